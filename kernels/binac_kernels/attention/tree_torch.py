"""Tree attention in torch ops, on any device: tiles of like shape go through batched matrix products together."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from binac_kernels.attention.layout import TreeLayout


class Batch(NamedTuple):
    """n tiles of M rows and L keys. A row's G query heads of one KV head are G rows of the matrix products."""

    rows: Tensor  # [n, M]; a short tile repeats its last row
    real: Tensor  # [n, M], false for those repeats
    keys: Tensor  # [n, L]
    unseen: Tensor  # [n, M, L]
    live: int  # only this many keys, the last, can be live


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context: tuple[Tensor, Tensor] | None,
    layout: TreeLayout,
    scale: float,
    softcap: float | None,
    window: int | None,
    with_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    keys, values = all_keys(k, v, context, layout)
    queries = _by_kv_head(q, keys)
    out = queries.new_empty(len(q) + 1, *queries.shape[1:])
    lse = queries.new_empty(len(q) + 1, k.shape[1], q.shape[1] // k.shape[1])
    for batch in _batches(layout, window):
        tile_q = _take(queries, batch.rows, q.shape[2])
        scores = _scores(tile_q, _take(keys, batch.keys, q.shape[2]), scale, softcap)
        _put(out, batch, _softmax(scores, batch) @ _take(values, batch.keys, q.shape[2]))
        if with_lse:
            _put(lse, batch, scores.logsumexp(-1))
    return out[:-1].view(q.shape).to(q.dtype), lse[:-1].flatten(1) if with_lse else q.new_empty(0, dtype=torch.float32)


def backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context: tuple[Tensor, Tensor] | None,
    layout: TreeLayout,
    scale: float,
    softcap: float | None,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A tile holds all of its keys, so the softmax is computed again. `lse` is given only if it holds sinks."""
    size = q.shape[2]
    keys, values = all_keys(k, v, context, layout)
    queries, d_out = _by_kv_head(q, keys), _by_kv_head(d_out, keys)
    dq = queries.new_empty(len(q) + 1, *queries.shape[1:])
    dk, dv = torch.zeros_like(keys), torch.zeros_like(values)
    for batch in _batches(layout, window):
        tile_q, tile_k = _take(queries, batch.rows, size), _take(keys, batch.keys, size)
        tile_d_out = _take(d_out, batch.rows, size)
        _by_row(tile_d_out, batch).mul_(batch.real[:, :, None, None])
        scores = _scores(tile_q, tile_k, scale, softcap)
        slope = None if softcap is None else 1 - (scores / softcap).square_()
        p = _softmax(scores, batch)
        if lse.numel():
            p *= (scores.logsumexp(-1, True) - _take(lse.view(len(q), k.shape[1], -1), batch.rows, 1)).exp_()
        dp = torch.bmm(tile_d_out, _take(values, batch.keys, size).mT, out=scores)
        ds = torch.ops.aten._softmax_backward_data(dp, p, -1, p.dtype)
        if slope is not None:
            ds *= slope
        _put(dq, batch, ds @ tile_k)
        live_keys = batch.keys[:, -batch.live :]
        _accumulate(dk, live_keys, ds[..., -batch.live :].mT @ tile_q)
        _accumulate(dv, live_keys, p[..., -batch.live :].mT @ tile_d_out)
    dq, dk, dv = dq[:-1].view(q.shape).mul_(scale), dk[: len(k)].mul_(scale), dv[: len(v)]
    return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)


def _batches(layout: TreeLayout, window: int | None) -> Iterator[Batch]:
    device, done = layout.positions.device, 0
    for count, height, ancestors, live_ancestors, rise in layout.torch_batches.tolist():
        first, stop = layout.torch_tiles[done : done + count, :, None].long().unbind(1)
        done += count
        if window is not None:
            ancestors = min(ancestors, rise + window - 1)
        padded_rows = first + torch.arange(height, device=device)
        rows = torch.minimum(padded_rows, stop - 1)
        # Paths are aligned at their deep end; a short one repeats its root, which then no row sees.
        depths = layout.positions[first] + torch.arange(-ancestors, 0, device=device)
        path = layout.path_starts[first] + depths.clamp(min=0)
        keys = torch.cat([layout.path_keys[path], rows], dim=1)
        ends = torch.cat([layout.path_ends[path] * (depths >= 0), layout.ends[rows]], dim=1)
        unseen = rows[:, :, None] >= ends[:, None]
        unseen[..., ancestors:] |= rows[:, :, None] < padded_rows[:, None]
        if window is not None:
            positions = layout.positions[rows]
            unseen |= positions[:, :, None] - window >= torch.cat([depths, positions], dim=1)[:, None]
        yield Batch(rows, padded_rows < stop, keys, unseen, min(live_ancestors, ancestors) + height)


def all_keys(k: Tensor, v: Tensor, context: tuple[Tensor, Tensor] | None, layout: TreeLayout) -> tuple[Tensor, Tensor]:
    """The live rows and then the context, [T + C, Hkv, D], in at least fp32."""
    if context is not None:
        k = torch.cat([k, context[0].index_select(0, layout.context_slots)])
        v = torch.cat([v, context[1].index_select(0, layout.context_slots)])
    dtype = torch.promote_types(k.dtype, torch.float32)
    return k.to(dtype).contiguous(), v.to(dtype).contiguous()


def _by_kv_head(x: Tensor, keys: Tensor) -> Tensor:
    """[T, Hq, D] -> [T, Hkv, G·D]"""
    return x.to(keys.dtype).contiguous().flatten(1).unflatten(1, (keys.shape[1], -1))


def _by_row(tiles: Tensor, batch: Batch) -> Tensor:
    """[Hkv·n, M·G, X] -> [Hkv, n, M, G, X]"""
    count, height = batch.rows.shape
    return tiles.view(-1, count, height, tiles.shape[1] // height, tiles.shape[2])


def _flat_index(x: Tensor, index: Tensor) -> Tensor:
    """The rows of x.flatten(0, 1) that make up x[index], with the head outermost."""
    heads = torch.arange(x.shape[1], device=x.device)
    return heads[:, None, None].add(index, alpha=x.shape[1]).flatten()


def _take(x: Tensor, index: Tensor, size: int) -> Tensor:
    """x [*, Hkv, G·size] at index [n, M] -> [Hkv·n, M·G, size]"""
    return x.flatten(0, 1).index_select(0, _flat_index(x, index)).view(x.shape[1] * len(index), -1, size)


def _put(x: Tensor, batch: Batch, tiles: Tensor) -> None:
    """The last row of x takes the padding."""
    index = _flat_index(x, batch.rows.where(batch.real, len(x) - 1))
    x.flatten(0, 1).index_copy_(0, index, tiles.view(len(index), -1))


def _accumulate(x: Tensor, index: Tensor, tiles: Tensor) -> None:
    flat, index, tiles = x.flatten(0, 1), _flat_index(x, index), tiles.flatten(0, 1)
    # Each of these is deterministic on its device only.
    if x.is_cpu:
        flat.index_add_(0, index, tiles)
    else:
        flat.index_put_((index,), tiles, accumulate=True)


def _scores(q: Tensor, k: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = q.new_empty(*q.shape[:2], k.shape[1]).baddbmm_(q, k.mT, beta=0, alpha=scale / (softcap or 1))
    return scores if softcap is None else scores.tanh_().mul_(softcap)


def _softmax(scores: Tensor, batch: Batch) -> Tensor:
    """Mask the scores in place, and return their softmax."""
    _by_row(scores, batch).add_(torch.where(batch.unseen, -torch.inf, 0.0)[:, :, None])
    return scores.softmax(-1)
