"""The logits that a sampler needs."""

import torch
from torch import Tensor

from binac_kernels.checks import shape_of
from binac_kernels.head.checks import head_operands
from binac_kernels.head.gemm import gemm, operand_dtype

WIDENED_ROWS = 2048  # of a weight that must be widened, at a time


def head_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """`hidden` [B, H] times `weight` [V, H] as fp32 [B, V], never rounded to the inputs' dtype. No gradient."""
    hidden, weight = head_operands(hidden, weight)
    if hidden.ndim != 2:
        raise ValueError(f"hidden must be [B, H], not {shape_of(hidden)}")
    return _head_logits(hidden.detach(), weight.detach())


@torch.library.custom_op("binac::head_logits", mutates_args=())
def _head_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    logits = _empty_logits(hidden, weight)
    if weight.dtype == operand_dtype(hidden, weight, "auto"):
        return gemm(hidden, weight.T, logits, "auto")
    for tile, out in zip(weight.split(WIDENED_ROWS), logits.split(WIDENED_ROWS, dim=1), strict=True):
        gemm(hidden, tile.T, out, "auto")
    return logits


@_head_logits.register_fake
def _empty_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return hidden.new_empty(hidden.shape[0], weight.shape[0], dtype=torch.float32)
