"""SwiGLU and GeGLU on a packed gate and up projection."""

from typing import Any, get_args

import torch
from torch import Tensor

from binac_kernels.backend import Backend, check_backend, uses_triton
from binac_kernels.layer import reference
from binac_kernels.layer.projection import Projection, as_projection, check_parts
from binac_kernels.layer.reference import Activation


def gated_activation(gate_up: Tensor | Projection, activation: Activation, *, backend: Backend = "auto") -> Tensor:
    """activation(gate) · up for `gate_up` [T, 2·I], the gate first -> [T, I]."""
    projection = as_projection("gate_up", gate_up)
    check_backend(backend)
    if activation not in get_args(Activation):
        raise ValueError(f"activation must be silu or gelu_tanh, not {activation!r}")
    half = (sum(projection.splits) + 1) // 2
    check_parts("gate_up", projection, half, half)
    if not uses_triton(backend, projection.values):
        return reference.gated_activation(projection.tensor(), activation)
    return _forward(*projection.arguments(), activation)


@torch.library.custom_op("binac::gated_activation", mutates_args=())
def _forward(
    values: Tensor, splits: list[int], b: Tensor | None, start: int, choice: Tensor | None, activation: str
) -> Tensor:
    from binac_kernels.layer.gate_triton import launch

    out = _empty_output(values, splits)
    launch(Projection(values, tuple(splits), b, start, choice), activation, out, None)
    return out


@_forward.register_fake
def _empty_output(values: Tensor, splits: list[int], *_: Any) -> Tensor:
    return values.new_empty(values.shape[0], sum(splits) // 2)


@torch.library.custom_op("binac::gated_activation_backward", mutates_args=())
def _backward(grad: Tensor, values: Tensor, splits: list[int], b: Tensor | None, start: int, activation: str) -> Tensor:
    from binac_kernels.layer.gate_triton import launch

    d_values = _empty_gradient(grad, values)
    launch(Projection(values, tuple(splits), b, start), activation, d_values, grad.contiguous())
    return d_values


@_backward.register_fake
def _empty_gradient(grad: Tensor, values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, ctx.splits, b, ctx.start, _, ctx.activation = inputs
    ctx.save_for_backward(values, b)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, b = ctx.saved_tensors
    return _backward(grad, values, ctx.splits, b, ctx.start, ctx.activation), None, None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
