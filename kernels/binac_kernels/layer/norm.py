"""The residual sum and the RMS norm that follows it."""

from typing import Any

import torch
from torch import Tensor

from binac_kernels.backend import Backend, check_backend, uses_triton
from binac_kernels.checks import check_kind, same_sizes, shape_of
from binac_kernels.layer import reference
from binac_kernels.layer.projection import Projection, as_projection, check_norm_weight, check_parts, check_rows


def add_norm(
    residual: Tensor,
    update: Tensor | Projection | None,
    weight: Tensor,
    *,
    update_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """`residual` + `update`, each [T, H], and that sum's RMS norm, scaled by `offset` + `weight`.

    With `update_weight`, the update is normalised before it is added. Both results have `residual`'s dtype.
    """
    check_kind("a tensor", residual=residual)
    check_kind("a number", eps=eps, offset=offset)
    check_rows("residual", residual)
    check_backend(backend)
    size = residual.shape[1]
    check_norm_weight("weight", weight, size, residual.device)
    if update_weight is not None:
        check_norm_weight("update_weight", update_weight, size, residual.device)
    projection = None if update is None else as_projection("update", update)
    if projection is not None:
        check_parts("update", projection, size)
        if not same_sizes(projection.values.shape[:1], residual.shape[:1]):
            raise ValueError(f"update has {shape_of(projection.values)[0]} rows, and residual {shape_of(residual)[0]}")
        if projection.values.device != residual.device:
            raise ValueError(f"update is on {projection.values.device} and residual on {residual.device}")
    if not uses_triton(backend, residual):
        finished = None if projection is None else projection.tensor()
        return reference.add_norm(residual, finished, weight, update_weight, eps, offset)
    if projection is None:
        return residual, _forward(residual, None, None, 0, None, weight, None, eps, offset)[1]
    values, _, b, start, choice = projection
    return _forward(residual, values, b, start, choice, weight, update_weight, eps, offset)


def _update(residual: Tensor, values: Tensor | None, b: Tensor | None, *rest: Any) -> Projection | None:
    return None if values is None else Projection(values, (residual.shape[1],), b, *rest)


@torch.library.custom_op("binac::add_norm", mutates_args=())
def _forward(
    residual: Tensor, values: Tensor | None, b: Tensor | None, start: int, choice: Tensor | None,
    weight: Tensor, update_weight: Tensor | None, eps: float, offset: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The sum, which has no rows without an update, and its norm."""
    from binac_kernels.layer.norm_triton import forward

    total, normed = _empty_outputs(residual, values)
    forward(residual, _update(residual, values, b, start, choice), total, normed, weight, update_weight, eps, offset)
    return total, normed


@_forward.register_fake
def _empty_outputs(residual: Tensor, values: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    return residual.new_empty(0 if values is None else residual.shape), residual.new_empty(residual.shape)


@torch.library.custom_op("binac::add_norm_backward", mutates_args=())
def _backward(
    d_total: Tensor | None, d_normed: Tensor, total: Tensor, columns: int,
    values: Tensor | None, b: Tensor | None, start: int,
    weight: Tensor, update_weight: Tensor | None, eps: float, offset: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of the sum, padded to `columns`, and with `values`, theirs."""
    from binac_kernels.layer.norm_triton import backward

    d_sum, d_values = _empty_gradients(d_total, d_normed, total, columns, values)
    update = _update(total, values, b, start)
    backward(d_total, d_normed, total, update, d_sum, d_values, weight, update_weight, eps, offset)
    return d_sum, d_values


@_backward.register_fake
def _empty_gradients(
    d_total: Tensor | None, d_normed: Tensor, total: Tensor, columns: int, values: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    d_values = total.new_empty(0) if values is None else values.new_empty(values.shape)
    return total.new_empty(total.shape[0], columns), d_values


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    residual, values, b, ctx.start, _, weight, update_weight, ctx.eps, ctx.offset = inputs
    ctx.adds, apart = values is not None, update_weight is not None
    # An update that is added as it is has the sum's gradient, so one tensor serves both.
    ctx.columns = (values if ctx.adds and not apart else residual).shape[1]
    ctx.set_materialize_grads(False)
    saved = (values, b) if apart else (None, None)
    ctx.save_for_backward(output[0] if ctx.adds else residual, *saved, weight, update_weight)


def _differentiate(ctx: Any, d_total: Tensor | None, d_normed: Tensor | None) -> tuple[Tensor | None, ...]:
    total, values, b, weight, update_weight = ctx.saved_tensors
    d_sum, d_values = _backward(
        d_total if ctx.adds else None, torch.zeros_like(total) if d_normed is None else d_normed, total, ctx.columns,
        values, b, ctx.start, weight, update_weight, ctx.eps, ctx.offset,
    )  # fmt: skip
    d_update = None if not ctx.adds else d_sum if values is None else d_values
    return d_sum[:, : total.shape[1]], d_update, *[None] * 7


_forward.register_autograd(_differentiate, setup_context=_save)
