"""From a packed QKV projection to attention's inputs: the QK norm, RoPE and the write to the KV pool."""

from typing import Any

import torch
from torch import Tensor

from binac_kernels.backend import Backend, check_backend, uses_triton
from binac_kernels.checks import check_kind, same_sizes, shape_of, shown
from binac_kernels.layer import reference
from binac_kernels.layer.projection import Projection, as_projection, check_norm_weight, check_parts
from binac_kernels.rotary import check_angles


def qkv_rotary(
    qkv: Tensor | Projection,
    cos: Tensor,
    sin: Tensor,
    heads: int,
    kv_heads: int,
    *,
    weights: tuple[Tensor, Tensor] | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    store: tuple[Tensor, Tensor, Tensor] | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """`qkv` [T, (Hq + 2·Hkv)·D] -> q [T, Hq, D], k and v [T, Hkv, D]; q and k are turned as by `rotary`.

    `weights` are those of an RMS norm over each head of q and of k, before the turn. `store` is (k_cache, v_cache,
    slots): row t of k and v is also written to slot slots[t] of the pool [S, Hkv, D], and there is then no gradient.
    """
    projection = as_projection("qkv", qkv)
    values = projection.values
    check_kind("a tensor", cos=cos, sin=sin)
    check_kind("an integer", heads=heads, kv_heads=kv_heads)
    check_kind("a number", eps=eps, offset=offset)
    check_backend(backend)
    width = sum(projection.splits)
    if min(heads, kv_heads) < 1 or width % (2 * (heads + 2 * kv_heads)):
        width, heads, kv_heads = shown((width, heads, kv_heads))
        raise ValueError(f"qkv's {width} columns are not {heads} + 2 × {kv_heads} heads of an even size")
    size = width // (heads + 2 * kv_heads)
    check_parts("qkv", projection, heads * size, kv_heads * size, kv_heads * size)
    check_angles(cos, sin, values[:, :width].unflatten(1, (heads + 2 * kv_heads, size)))
    for weight in weights or ():
        check_norm_weight("each of weights", weight, size, values.device)
    if store is not None:
        _check_store(values, (kv_heads, size), *store)
    cos, sin = cos.detach(), sin.detach()

    if not uses_triton(backend, values):
        q, k, v = reference.qkv_rotary(projection.tensor(), cos, sin, heads, kv_heads, weights, eps, offset)
        if store is not None:
            store[0][store[2]], store[1][store[2]] = k, v
        return q, k, v
    arguments = *projection.arguments(), cos, sin, heads, kv_heads, *(weights or (None, None)), eps, offset
    return _forward(*arguments) if store is None else _forward_and_store(*arguments, *store)


def _check_store(values: Tensor, row: tuple[int, int], k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    check_kind("a tensor", k_cache=k_cache, v_cache=v_cache, slots=slots)
    for pool in (k_cache, v_cache):
        if pool.shape != (k_cache.shape[0], *row) or pool.dtype != values.dtype or not pool.is_contiguous():
            raise ValueError(
                f"k_cache and v_cache must be contiguous {values.dtype} [S, {row[0]}, {row[1]}], "
                f"not {pool.dtype} {shape_of(pool)}"
            )
    if slots.dtype not in (torch.int32, torch.int64) or not same_sizes(slots.shape, values.shape[:1]):
        raise ValueError(f"slots must be int32 or int64 {shape_of(values)[:1]}, not {slots.dtype} {shape_of(slots)}")
    if not values.device == k_cache.device == v_cache.device == slots.device:
        raise ValueError(f"k_cache, v_cache and slots must be on {values.device}")
    if values.requires_grad and torch.is_grad_enabled():
        raise ValueError("qkv gets no gradient when store is given: call it under torch.no_grad()")


def _run(
    values: Tensor, splits: list[int], b: Tensor | None, start: int, choice: Tensor | None,
    cos: Tensor, sin: Tensor, heads: int, kv_heads: int,
    q_weight: Tensor | None, k_weight: Tensor | None, eps: float, offset: float, store: tuple[Tensor, ...] | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    from binac_kernels.layer.qkv_triton import forward

    outputs = _empty_outputs(values, splits, b, start, choice, cos, sin, heads, kv_heads)
    projection = Projection(values, tuple(splits), b, start, choice)
    forward(projection, outputs, store, cos, sin, q_weight, k_weight, eps, offset)
    return outputs


@torch.library.custom_op("binac::qkv_rotary", mutates_args=())
def _forward(
    values: Tensor, splits: list[int], b: Tensor | None, start: int, choice: Tensor | None,
    cos: Tensor, sin: Tensor, heads: int, kv_heads: int,
    q_weight: Tensor | None, k_weight: Tensor | None, eps: float, offset: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return _run(values, splits, b, start, choice, cos, sin, heads, kv_heads, q_weight, k_weight, eps, offset, None)


@torch.library.custom_op("binac::qkv_rotary_store", mutates_args=("k_cache", "v_cache"))
def _forward_and_store(
    values: Tensor, splits: list[int], b: Tensor | None, start: int, choice: Tensor | None,
    cos: Tensor, sin: Tensor, heads: int, kv_heads: int,
    q_weight: Tensor | None, k_weight: Tensor | None, eps: float, offset: float,
    k_cache: Tensor, v_cache: Tensor, slots: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    store = k_cache, v_cache, slots
    return _run(values, splits, b, start, choice, cos, sin, heads, kv_heads, q_weight, k_weight, eps, offset, store)


@_forward.register_fake
@_forward_and_store.register_fake
def _empty_outputs(values: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    cos, _, heads, kv_heads = rest[4:8]
    q, k, v = (values.new_empty(values.shape[0], count, 2 * cos.shape[1]) for count in (heads, kv_heads, kv_heads))
    return q, k, v


@torch.library.custom_op("binac::qkv_rotary_backward", mutates_args=())
def _backward(
    dq: Tensor, dk: Tensor, dv: Tensor, columns: int,
    values: Tensor | None, splits: list[int], b: Tensor | None, start: int,
    cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, eps: float, offset: float,
) -> Tensor:  # fmt: skip
    """Only a norm needs `values`."""
    from binac_kernels.layer.qkv_triton import backward

    d_values = _empty_gradient(dq, dk, dv, columns)
    projection = None if values is None else Projection(values, tuple(splits), b, start)
    grads = dq.contiguous(), dk.contiguous(), dv.contiguous()
    backward(projection, grads, d_values, cos, sin, q_weight, k_weight, eps, offset)
    return d_values


@_backward.register_fake
def _empty_gradient(dq: Tensor, dk: Tensor, dv: Tensor, columns: int, *_: Any) -> Tensor:
    return dq.new_empty(dq.shape[0], columns)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    values, ctx.splits, b, ctx.start, _, cos, sin, _, _, q_weight, k_weight, ctx.eps, ctx.offset = inputs
    ctx.columns = values.shape[1]
    ctx.save_for_backward(*((None, None) if q_weight is None else (values, b)), cos, sin, q_weight, k_weight)


def _differentiate(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
    values, b, *constants = ctx.saved_tensors
    d_values = _backward(dq, dk, dv, ctx.columns, values, ctx.splits, b, ctx.start, *constants, ctx.eps, ctx.offset)
    return d_values, *[None] * 12


_forward.register_autograd(_differentiate, setup_context=_save)
