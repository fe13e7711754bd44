"""Selecting rows. The backward pass of `index_select` adds with atomics, which in bf16 round in no fixed order."""

from typing import Any

import torch
from torch import Tensor


def select_rows(x: Tensor, rows: Tensor, *, repeats: bool) -> Tensor:
    """`x[rows]` of a matrix. If a row `repeats`, its gradients are summed in fp32 and in a fixed order."""
    return _SelectRows.apply(x, rows, repeats)


class _SelectRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, repeats: bool) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape, ctx.repeats = x.shape, repeats
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (rows,) = ctx.saved_tensors
        if not ctx.repeats:
            return grad.new_zeros(ctx.shape).index_copy_(0, rows, grad), None, None
        summed = torch.ops.aten.embedding_dense_backward(grad.float(), rows, ctx.shape[0], -1, False)
        return summed.to(grad.dtype), None, None
