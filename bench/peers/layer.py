"""What lies between a Gemma layer's GEMMs, in torch ops or Liger's kernels."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-6


def add_norm(residual: Tensor, weight: Tensor, update: Tensor, liger: bool) -> tuple[Tensor, Tensor]:
    total = residual + update
    if liger:
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction

        return total, LigerRMSNormFunction.apply(total, weight, EPS, 1.0, "gemma", False)
    return total, F.rms_norm(total, weight.shape, 1 + weight, EPS)


def geglu(gate_up: Tensor, liger: bool) -> list[Tensor]:
    gate, up = gate_up.chunk(2, dim=-1)
    if liger:
        from liger_kernel.ops.geglu import LigerGELUMulFunction

        return [LigerGELUMulFunction.apply(gate, up)]
    return [F.gelu(gate, approximate="tanh") * up]


def rotary(cos: Tensor, sin: Tensor, heads: int, kv_heads: int, dtype: torch.dtype) -> Callable[..., list[Tensor]]:
    from transformers.models.gemma.modeling_gemma import apply_rotary_pos_emb

    cos, sin = (table.repeat(1, 2)[None].to(dtype) for table in (cos, sin))

    def split_and_turn(qkv: Tensor, liger: bool) -> list[Tensor]:
        q, k, v = qkv.unflatten(1, (heads + 2 * kv_heads, -1)).split([heads, kv_heads, kv_heads], dim=1)
        turn = apply_rotary_pos_emb
        if liger:
            from liger_kernel.transformers.rope import liger_rotary_pos_emb as turn
        turned = turn(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos, sin)
        return [*(x.squeeze(0).transpose(0, 1) for x in turned), v]

    return split_and_turn
