"""Rotary position embedding, in the rotate-half convention."""

from typing import Any

import torch
from torch import Tensor

from binac_kernels import cpu
from binac_kernels.backend import Backend, check_backend, uses_triton
from binac_kernels.checks import FLOATS, check_kind, same_sizes, shape_of


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, backend: Backend = "auto") -> Tensor:
    """Turn each pair (x[i], x[i + D/2]) of `x` [T, heads, D] by the angles of fp32 `cos` and `sin` [T, D/2].

    `x` may have any strides. The result is contiguous, in `x`'s dtype, and rounded once. Only `x` gets a gradient.
    """
    check_kind("a tensor", x=x, cos=cos, sin=sin)
    check_backend(backend)
    if x.ndim != 3 or x.shape[2] % 2 or x.dtype not in FLOATS:
        raise ValueError(f"x must be fp32, bf16 or fp16 [T, heads, D] with even D, not {x.dtype} {shape_of(x)}")
    check_angles(cos, sin, x)
    return _rotary(x, cos.detach(), sin.detach(), 1.0, backend)


def check_angles(cos: Tensor, sin: Tensor, x: Tensor) -> None:
    for table in (cos, sin):
        if not same_sizes(table.shape, (x.shape[0], x.shape[2] // 2)):
            raise ValueError(f"cos and sin must be [T, D/2] for x [T, heads, D] {shape_of(x)}, not {shape_of(table)}")
        if table.dtype != torch.float32 or table.device != x.device:
            raise ValueError(f"cos and sin must be fp32 on {x.device}, not {table.dtype} on {table.device}")


@torch.library.custom_op("binac::rotary", mutates_args=())
def _rotary(x: Tensor, cos: Tensor, sin: Tensor, sign: float, backend: str) -> Tensor:
    if uses_triton(backend, x) and x.numel():
        from binac_kernels.rotary_triton import rotate

        return rotate(x, cos.contiguous(), sin.contiguous(), sign)
    if x.is_cpu and backend == "auto":
        return cpu.rotary(x.float(), cos, sin if sign > 0 else -sin).to(x.dtype)
    out = x.new_empty(x.shape, dtype=torch.float32)
    (first, second), (out_first, out_second) = x.tensor_split(2, dim=2), out.tensor_split(2, dim=2)
    cos, sin = cos[:, None], sin[:, None]
    torch.mul(first, cos, out=out_first).addcmul_(second, sin, value=-sign)
    torch.mul(second, cos, out=out_second).addcmul_(first, sin, value=sign)
    return out.to(x.dtype)


@_rotary.register_fake
def _(x: Tensor, cos: Tensor, sin: Tensor, sign: float, backend: str) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, cos, sin, ctx.sign, ctx.backend = inputs
    ctx.save_for_backward(cos, sin)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin = ctx.saved_tensors
    turned_back = _rotary(grad, cos, sin, -ctx.sign, ctx.backend)  # a rotation's transpose is its inverse
    return turned_back, None, None, None, None


_rotary.register_autograd(_backward, setup_context=_save)
