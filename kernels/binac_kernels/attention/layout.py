"""The index tables that tree attention reads, built once for all layers.

Take consecutive live nodes with no context node between them. In depth-first order they see nothing but the ancestors
of the first and each other. So the keys of a tile of queries are one path, followed by the tile's own rows.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from binac_kernels.backend import ON_THE_HOST
from binac_kernels.checks import check_kind, same_sizes, shape_of
from binac_kernels.forest import Forest
from binac_kernels.transfer import upload

TILE_ROWS = 128  # of a tile in `query_tiles` and `key_work`; a kernel cuts it into its own blocks
TORCH_TILE_ROWS = 48
CPU_BATCH_PAIRS = 1 << 16  # query-key pairs in one batch of tiles: its scores should stay in cache
GPU_BATCH_PAIRS = 1 << 20
GATHER_ROWS = 8  # gathering a key costs as much as scoring it for this many queries


class TreeLayout(NamedTuple):
    """A forest's T live nodes (the rows of q, k and v) and the C context nodes that they see."""

    positions: Tensor  # [T]
    ends: Tensor  # [T]: rows j <= i < ends[j] see row j
    path_starts: Tensor  # [T]: a row's ancestor at position p is entry path_starts[row] + p of the next three
    path_addresses: Tensor  # [input tokens]: a row, or ~slot for context
    path_keys: Tensor  # [input tokens]: a row, or T + an index into context_slots
    path_ends: Tensor  # [input tokens]: one past the last row that sees the node
    context_slots: Tensor  # [C]
    query_tiles: Tensor  # [tiles, 2]: first row and one past the last, the deepest tile first
    key_work: Tensor  # [ceil(T / TILE_ROWS) + 1]: running total of the rows that see each tile of keys
    torch_tiles: Tensor  # [tiles, 2], in the order of torch_batches
    torch_batches: Tensor  # [batches, 5], on the CPU: see `_batch_tiles`
    pool_size: Tensor  # [], on the CPU: the fewest slots that the pool can have


def tree_layout(
    forest: Forest, queries: Tensor | None = None, slots: Tensor | None = None, *, device: torch.device | str
) -> TreeLayout:
    """Index `forest` for `tree_attention` on `device`.

    `queries` (bool [N], all by default) marks the live nodes, and must include their descendants. Every other node is
    context, whose key and value lie in the KV pool at `slots` (int64 [N]).
    """
    if not isinstance(forest, Forest):
        raise ValueError(f"forest must come from pack_forest, not be a {type(forest).__name__}")
    check_kind("a tensor or None", queries=queries, slots=slots)
    for name, tensor, dtype in (("queries", queries, torch.bool), ("slots", slots, torch.int64)):
        if tensor is not None and (tensor.dtype != dtype or not same_sizes(tensor.shape, forest.positions.shape)):
            wanted = f"{dtype} {shape_of(forest.positions)}"
            raise ValueError(f"{name} must be {wanted}, not {tensor.dtype} {shape_of(tensor)}")
    tables = _build(forest.positions, forest.subtree_end, forest.nodes, queries, slots, torch.device(device))
    return TreeLayout(*tables)


@torch.library.custom_op("binac::tree_layout", mutates_args=(), tags=ON_THE_HOST)
def _build(
    positions: Tensor,
    subtree_end: Tensor,
    nodes: Tensor,
    queries: Tensor | None,
    slots: Tensor | None,
    device: torch.device,
) -> list[Tensor]:
    depth, end, path_nodes = positions.numpy(), subtree_end.numpy(), nodes.numpy()
    is_live = np.ones(len(depth), dtype=bool) if queries is None else queries.numpy(force=True)
    rows_before = _running_total(is_live)
    live, row_ends = np.flatnonzero(is_live), rows_before[end]
    rows = np.arange(len(live))
    if (broken := live[row_ends[live] - rows != end[live] - live]).size:
        raise ValueError(f"every descendant of a live node must be live, but node {broken[-1]} has one that is not")

    context = np.flatnonzero(~is_live & (row_ends > rows_before[:-1]))
    context_slots = _slots_of(context, slots)
    addresses, keys = rows_before[:-1].copy(), rows_before[:-1].copy()
    addresses[context], keys[context] = ~context_slots, len(live) + np.arange(len(context))
    occurrence = np.empty_like(depth)
    occurrence[path_nodes] = np.arange(len(path_nodes))  # any sequence through a node holds its path

    row_depth, ends = depth[live], row_ends[live]
    runs = np.flatnonzero(np.diff(live, prepend=-2) > 1)
    query_tiles = _cut_runs(runs, len(live), TILE_ROWS, evenly=False)
    key_starts = rows[::TILE_ROWS]
    live_roots = np.maximum.accumulate(np.where(np.diff(np.maximum.accumulate(ends), prepend=0) > 0, rows, 0))
    torch_tiles, torch_batches = _batch_tiles(
        _cut_runs(runs, len(live), TORCH_TILE_ROWS, evenly=True),
        row_depth,
        row_depth - row_depth[live_roots],
        CPU_BATCH_PAIRS if device.type == "cpu" else GPU_BATCH_PAIRS,
    )
    on_device = (
        row_depth,
        ends,
        occurrence[live] - row_depth,
        addresses[path_nodes],
        keys[path_nodes],
        row_ends[path_nodes],
        context_slots,
        query_tiles[np.argsort(-row_depth[query_tiles[:, 0]], kind="stable")],
        _running_total(np.maximum.reduceat(ends, key_starts) - key_starts),
        torch_tiles,
    )
    return [
        *(upload(torch.tensor(table, dtype=torch.int32, device="cpu"), device) for table in on_device),
        torch.tensor(torch_batches, device="cpu"),
        torch.tensor(context_slots.max(initial=-1) + 1, device="cpu"),
    ]


@_build.register_fake
def _(
    positions: Tensor,
    subtree_end: Tensor,
    nodes: Tensor,
    queries: Tensor | None,
    slots: Tensor | None,
    device: torch.device,
) -> list[Tensor]:
    size = torch.library.get_ctx().new_dynamic_size
    rows = positions.shape[0] if queries is None else size()
    shapes = [(rows,)] * 3 + [nodes.shape] * 3 + [(size(),), (size(), 2), (size(),), (size(), 2)]
    on_device = [nodes.new_empty(shape, dtype=torch.int32, device=device) for shape in shapes]
    return [*on_device, nodes.new_empty((size(), 5)), nodes.new_empty(())]


def _running_total(values: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(values)])


def _slots_of(context: np.ndarray, slots: Tensor | None) -> np.ndarray:
    if slots is None:
        if context.size:
            raise ValueError("the forest has context nodes, so slots must say where they lie in the KV pool")
        return context
    found = slots.numpy(force=True)[context]
    if (wrong := np.flatnonzero((found < 0) | (found >= 2**31))).size:
        raise ValueError(f"context node {context[wrong[0]]} has slot {found[wrong[0]]}, which no pool has")
    return found


def _cut_runs(starts: np.ndarray, total: int, most: int, *, evenly: bool) -> np.ndarray:
    """Cut the runs that begin at `starts` into tiles of at most `most` rows: [tiles, 2]."""
    lengths = np.diff(starts, append=total)
    counts = -(-lengths // most)
    run = np.repeat(np.arange(len(starts)), counts)
    index = np.arange(len(run)) - _running_total(counts)[run]
    first = starts[run] + (index * lengths[run] // counts[run] if evenly else index * most)
    return np.stack([first, first + np.diff(first, append=total)], axis=1)


def _batch_tiles(
    tiles: np.ndarray, depth: np.ndarray, live_depth: np.ndarray, pairs: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sort tiles of like shape into batches of about `pairs` query-key pairs.

    A batch is its number of tiles and the largest, over them, of: rows, ancestors, live ancestors, and ancestors that
    are no shallower than the tile's shallowest row.
    """
    first, rows = tiles[:, 0], tiles[:, 1] - tiles[:, 0]
    keys = depth[first] + rows
    height, width = np.ceil(2 * np.log2(rows + GATHER_ROWS)), np.ceil(np.log2(keys))
    order = np.lexsort((keys, height))
    filled = np.cumsum(((rows + GATHER_ROWS) * keys)[order]) // pairs
    labels = np.stack([height[order], width[order], filled])
    starts = np.flatnonzero(np.diff(labels, prepend=-1).any(axis=0))
    extents = np.stack([rows, depth[first], live_depth[first], depth[first] - np.minimum.reduceat(depth, first)], 1)
    batches = np.column_stack([np.diff(starts, append=len(tiles)), np.maximum.reduceat(extents[order], starts)])
    return tiles[order], batches
