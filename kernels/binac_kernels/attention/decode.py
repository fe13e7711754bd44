"""Attention of one new token a row over a KV pool: the public function, its custom op and its torch path."""

from typing import Any

import torch
from torch import Tensor

from binac_kernels import cpu
from binac_kernels.attention.checks import check_options, check_pool, resolve_options
from binac_kernels.attention.plan import check_table, plan_shape
from binac_kernels.attention.sinks import check_sinks, drained
from binac_kernels.autocast import autocast
from binac_kernels.backend import Backend, uses_native, uses_triton
from binac_kernels.checks import check_kind, shape_of

GATHERED_ELEMENTS = 1 << 24  # of K, and of V, that the torch path holds at a time


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    plan: Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Let row b of q [B, Hq, D] attend to slots table[b, :lengths[b]] of the pool [S, Hkv, D] -> [B, Hq, D].

    The last of those slots is the row's own. `plan` comes from `plan_decode`; the options are `tree_attention`'s.
    Shapes are fixed and nothing waits for the device, so a CUDA graph can capture the call. There is no gradient.
    """
    check_kind("a tensor", q=q, k_cache=k_cache, v_cache=v_cache, plan=plan)
    q = autocast(q, k_cache.dtype)
    check_pool(q, k_cache, v_cache)
    check_table(table, lengths)
    check_options(q, scale, softcap, window, backend)
    check_sinks(q, sinks)
    if torch.is_grad_enabled() and q.requires_grad:
        raise ValueError("q gets no gradient from decode_attention: call it under torch.no_grad()")
    if table.shape[0] != q.shape[0]:
        raise ValueError(f"q has {shape_of(q)[0]} rows, but table has {shape_of(table)[0]}")
    if plan.dtype != torch.int32 or plan.shape != plan_shape(q.shape[0], q.shape[1] // k_cache.shape[1]):
        rows, heads, _ = shape_of(q)
        raise ValueError(f"plan must come from plan_decode for {rows} rows and group {heads // shape_of(k_cache)[1]}")
    if not q.device == table.device == plan.device:
        raise ValueError(f"q, table and plan must be on one device, not {q.device}, {table.device} and {plan.device}")
    return _decode(q, k_cache, v_cache, table, lengths, plan, scale, softcap, window, backend, sinks)


@torch.library.custom_op("binac::decode_attention", mutates_args=())
def _decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    plan: Tensor,
    scale: float | None,
    softcap: float | None,
    window: int | None,
    backend: str,
    sinks: Tensor | None = None,
) -> Tensor:
    scale, softcap, window = resolve_options(q, scale, softcap, window)
    if not len(q):
        return q.new_empty(q.shape)
    if uses_triton(backend, q):
        from binac_kernels.attention import decode_triton

        return decode_triton.decode(q, k_cache, v_cache, table, lengths, plan, scale, softcap, window, backend, sinks)
    if uses_native(backend, q) and sinks is None:
        return cpu.decode_attention(q, k_cache, v_cache, table, lengths, scale=scale, softcap=softcap, window=window)
    if q.is_cpu:
        _check_slots(table, lengths, len(k_cache))
    with torch.autocast(q.device.type, enabled=False):
        return _decode_torch(q, k_cache, v_cache, table, lengths, scale, softcap, window, sinks)


@_decode.register_fake
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


def _check_slots(table: Tensor, lengths: Tensor, pool_size: int) -> None:
    if ((lengths < 1) | (lengths > table.shape[1])).any():
        raise ValueError("lengths must lie between 1 and the table's width")
    if (((table < 0) | (table >= pool_size)) & (torch.arange(table.shape[1]) < lengths[:, None])).any():
        raise ValueError("table names a slot outside the cache")


def _decode_torch(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float,
    softcap: float | None,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    width = int(lengths.max()) if q.is_cpu else table.shape[1]
    width = min(width, window or width)
    positions = lengths[:, None] + torch.arange(-width, 0, device=q.device)  # [B, width], ending at the row's own
    slots = table.gather(1, positions.clamp(min=0))
    dtype = torch.promote_types(q.dtype, torch.float32)
    queries = (q.to(dtype) * scale).unflatten(1, (k_cache.shape[1], -1))  # [B, Hkv, G, D]
    out = q.new_empty(queries.shape)
    step = max(1, GATHERED_ELEMENTS // (width * k_cache[0].numel()))
    for start in range(0, len(q), step):
        rows = slice(start, start + step)
        scores = queries[rows] @ k_cache[slots[rows]].to(dtype).permute(0, 2, 3, 1)
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        scores.masked_fill_(positions[rows, None, None] < 0, -torch.inf)
        mixed = scores.softmax(-1) @ v_cache[slots[rows]].to(dtype).transpose(1, 2)
        out[rows] = mixed if sinks is None else drained(mixed, scores.logsumexp(-1), sinks.view(len(k_cache[0]), -1))
    return out.flatten(1, 2)
