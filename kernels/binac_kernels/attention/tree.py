"""Causal attention over a forest: the public function and its custom ops."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from binac_kernels.attention import tree_library, tree_native, tree_torch
from binac_kernels.attention.checks import check_heads, check_options, check_pool, resolve_options
from binac_kernels.attention.layout import TreeLayout, tree_layout
from binac_kernels.attention.sinks import check_sinks, drained, sink_gradient
from binac_kernels.autocast import autocast
from binac_kernels.backend import ON_THE_HOST, Backend, uses_native, uses_triton
from binac_kernels.checks import check_kind, same_sizes, shape_of
from binac_kernels.forest import Forest


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: TreeLayout | Forest,
    *,
    context: tuple[Tensor, Tensor] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Let each live node attend to itself and its ancestors: q [T, Hq, D], k and v [T, Hkv, D] -> [T, Hq, D].

    `context` is the KV pool, (k_cache, v_cache), each [S, Hkv, D]. It is read in place and gets no gradient. A score is
    softcap · tanh(scale · q·k / softcap), with scale 1/√D by default. A key `window` or more positions back is unseen.
    `sinks` [Hq] gives each head one more score, whose value is zero.
    Besides the usual ones, `backend` may be `flash-attn` or `varlen`: that library's, or torch's, fused attention.
    """
    check_kind("a tensor", q=q, k=k, v=v)
    k_cache, v_cache = (None, None) if context is None else context
    if context is not None:
        check_kind("a tensor", k_cache=k_cache, v_cache=v_cache)
    q, k, v = (autocast(x, None if k_cache is None else k_cache.dtype) for x in (q, k, v))
    check_heads(q, k, v, "k and v")
    by_library = backend in tree_library.BACKENDS
    check_options(q, scale, softcap, window, "torch" if by_library else backend)
    check_sinks(q, sinks)
    if context is not None:
        check_pool(q, *context)
        if context[0].shape[1] != k.shape[1]:
            raise ValueError(f"k has {shape_of(k)[1]} heads, but k_cache has {shape_of(context[0])[1]}")
    layout = _layout_for(q, k, layout)
    if by_library:
        if sinks is not None:
            raise ValueError(f"the {backend} backend has no sinks")
        options = resolve_options(q, scale, softcap, window)
        return tree_library.attend(q, k, v, _context(k_cache, v_cache, layout), layout, *options, backend)
    return _forward(q, k, v, k_cache, v_cache, list(layout), scale, softcap, window, backend, sinks)[0]


def _layout_for(q: Tensor, k: Tensor, layout: TreeLayout | Forest) -> TreeLayout:
    if isinstance(layout, Forest):
        layout = tree_layout(layout, device=q.device)
    if not isinstance(layout, TreeLayout):
        raise ValueError(f"layout must come from tree_layout or pack_forest, not be a {type(layout).__name__}")
    if not (same_sizes(q.shape[:1], layout.positions.shape) and same_sizes(k.shape[:1], layout.positions.shape)):
        raise ValueError(
            f"q and k must be [rows, heads, D], with a row for each of the {shape_of(layout.positions)[0]} live nodes, "
            f"not {shape_of(q)} and {shape_of(k)}"
        )
    if layout.positions.device != q.device:
        raise ValueError(f"the layout is for {layout.positions.device}, but q is on {q.device}")
    return layout


def _implementation(direction: str, backend: str, q: Tensor) -> Callable[..., Any]:
    if uses_triton(backend, q):
        from binac_kernels.attention import tree_triton

        return partial(getattr(tree_triton, direction), backend=backend)
    return getattr(tree_native if uses_native(backend, q) else tree_torch, direction)


def _lse_unit(backend: str, q: Tensor) -> float:
    """The Triton kernels keep the log-sum-exp in base 2, and the others in base e."""
    return math.log2(math.e) if uses_triton(backend, q) else 1.0


def _keeps_lse(backend: str, q: Tensor) -> bool:
    return uses_triton(backend, q) or uses_native(backend, q)


def _context(k_cache: Tensor | None, v_cache: Tensor | None, layout: TreeLayout) -> tuple[Tensor, Tensor] | None:
    needed = int(layout.pool_size)
    if not needed:
        return None
    if k_cache is None or v_cache is None:
        raise ValueError("the layout has context nodes, so context=(k_cache, v_cache) is needed")
    if needed > len(k_cache):
        raise ValueError(f"the layout reads slot {needed - 1}, but the KV pool has {len(k_cache)} slots")
    return k_cache, v_cache


@torch.library.custom_op("binac::tree_attention", mutates_args=(), tags=ON_THE_HOST)
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor | None,
    v_cache: Tensor | None,
    tables: list[Tensor],
    scale: float | None,
    softcap: float | None,
    window: int | None,
    backend: str,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output, and each row's log-sum-exp where the backward pass needs it. Both include the sinks."""
    layout = TreeLayout(*tables)
    context = _context(k_cache, v_cache, layout)
    options = resolve_options(q, scale, softcap, window)
    asked = {} if sinks is None or _keeps_lse(backend, q) else {"with_lse": True}
    with torch.autocast(q.device.type, enabled=False):
        out, lse = _implementation("forward", backend, q)(q, k, v, context, layout, *options, **asked)
    if sinks is None:
        return out, lse
    unit = _lse_unit(backend, q)
    return drained(out, lse / unit, sinks), torch.logaddexp(lse / unit, sinks.to(lse.dtype)) * unit


@_forward.register_fake
def _(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    backend, sinks = arguments[-2:]
    if sinks is None and not _keeps_lse(backend, q):
        return q.new_empty(q.shape), q.new_empty(0, dtype=torch.float32)
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float32))


@torch.library.custom_op("binac::tree_attention_backward", mutates_args=(), tags=ON_THE_HOST)
def _backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor | None,
    v_cache: Tensor | None,
    tables: list[Tensor],
    scale: float | None,
    softcap: float | None,
    window: int | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    layout = TreeLayout(*tables)
    context = _context(k_cache, v_cache, layout)
    options = resolve_options(q, scale, softcap, window)
    with torch.autocast(q.device.type, enabled=False):
        return _implementation("backward", backend, q)(d_out, out, lse, q, k, v, context, layout, *options)


@_backward.register_fake
def _(d_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[10], *output, *inputs[:5], *inputs[5])
    ctx.options = inputs[6:10]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Any, ...]:
    sinks, *saved = ctx.saved_tensors
    tables, d_sinks = saved[7:], None
    gradients = _backward(d_out, *saved[:7], tables, *ctx.options)
    if sinks is not None and sinks.requires_grad:
        out, lse = saved[:2]
        d_sinks = sink_gradient(d_out, out, lse / _lse_unit(ctx.options[-1], out), sinks)
    return *gradients, None, None, [None] * len(tables), None, None, None, None, d_sinks


_forward.register_autograd(_differentiate, setup_context=_save)
