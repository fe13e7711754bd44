"""Finishing a projection for ops that take plain tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from binac_kernels.backend import Backend, check_backend, uses_triton
from binac_kernels.checks import shown
from binac_kernels.layer.projection import Projection, as_projection


def split_projection(
    projected: Tensor | Projection, sizes: Sequence[int], *, backend: Backend = "auto"
) -> tuple[Tensor, ...]:
    """Add the low-rank term to a projection [T, N] in one launch, and return views of its columns in these sizes."""
    projection = as_projection("projected", projected)
    check_backend(backend)
    values, width = projection.values, sum(projection.splits)
    if sum(sizes) != width:
        raise ValueError(f"sizes must sum to the projection's {shown([width])[0]} columns, not be {shown(sizes)}")
    if projection.b is None or not uses_triton(backend, values):
        return projection.tensor().split(list(sizes), 1)
    # The result keeps the extra columns, so the backward pass of the split makes the whole gradient in one launch.
    return _forward(*projection.arguments()).split([*sizes, values.shape[1] - width], 1)[:-1]


@torch.library.custom_op("binac::finish_projection", mutates_args=())
def _forward(values: Tensor, splits: list[int], b: Tensor, start: int, choice: Tensor | None) -> Tensor:
    from binac_kernels.layer.split_triton import launch

    out = _empty_output(values)
    launch(Projection(values, tuple(splits), b, start, choice), out)
    return out


@_forward.register_fake
def _empty_output(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)


_forward.register_autograd(lambda _, grad: (grad, None, None, None, None))
