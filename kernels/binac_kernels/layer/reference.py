"""The layer's ops as plain torch, on finished projections. They also serve `backend="torch"`."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from binac_kernels.rotary_reference import rotary

Activation = Literal["silu", "gelu_tanh"]


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """In fp32 or wider."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (offset + weight.to(x.dtype))


def add_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, update_weight: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    if update is not None:
        update = update if update_weight is None else rms_norm(update, update_weight, eps, offset)
        residual = (residual + update).to(residual.dtype)
    return residual, rms_norm(residual, weight, eps, offset).to(residual.dtype)


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up


def qkv_rotary(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    heads: int,
    kv_heads: int,
    weights: tuple[Tensor, Tensor] | None,
    eps: float,
    offset: float,
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.unflatten(1, (heads + 2 * kv_heads, -1)).split([heads, kv_heads, kv_heads], dim=1)
    if weights is not None:
        q, k = rms_norm(q, weights[0], eps, offset), rms_norm(k, weights[1], eps, offset)
    return rotary(q, cos, sin).to(qkv.dtype), rotary(k, cos, sin).to(qkv.dtype), v.contiguous()
