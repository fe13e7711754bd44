"""Finishing a projection for ops that take plain tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from binac_kernels.backend import Backend, check_backend, uses_triton
from binac_kernels.checks import shown
from binac_kernels.layer.projection import Projection, as_projection


def split_projection(
    projected: Tensor | Projection, sizes: Sequence[int], *, backend: Backend = "auto"
) -> tuple[Tensor, ...]:
    """Add the low-rank term to a projection [T, N] in one launch, and return its columns in pieces of these sizes."""
    projection = as_projection("projected", projected)
    check_backend(backend)
    values, width = projection.values, sum(projection.splits)
    if sum(sizes) != width:
        raise ValueError(f"sizes must sum to the projection's {shown([width])[0]} columns, not be {shown(sizes)}")
    if projection.b is None or not uses_triton(backend, values):
        return projection.tensor().split(list(sizes), 1) if len(sizes) > 1 else (projection.tensor(),)
    if len(sizes) == 1:
        return (_forward(*projection.arguments(), width),)
    # The result keeps the extra columns, so the backward pass of the split makes the whole gradient in one launch.
    return _forward(*projection.arguments(), values.shape[1]).split([*sizes, values.shape[1] - width], 1)[:-1]


@torch.library.custom_op("binac::finish_projection", mutates_args=())
def _forward(values: Tensor, splits: list[int], b: Tensor, start: int, choice: Tensor | None, columns: int) -> Tensor:
    from binac_kernels.layer.split_triton import launch

    out = _empty_output(values, columns)
    launch(Projection(values, tuple(splits), b, start, choice), out)
    return out


@_forward.register_fake
def _empty_output(values: Tensor, *rest: Any) -> Tensor:
    return values.new_empty(values.shape[0], rest[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dropped = inputs[0].shape[1] - output.shape[1]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return F.pad(grad, (0, ctx.dropped)) if ctx.dropped else grad, *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save)
