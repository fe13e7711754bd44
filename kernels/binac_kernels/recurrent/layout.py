"""The index tables that the convolution and the delta rule read on a forest, built once for all layers.

The convolution runs along one line of rows, in which each chain of the forest comes after its nearest ancestors.

The delta rule runs in stages of independent runs. Where a forest branches after `CHUNK` tokens or more, the run ends,
and the branches go on from its state in the next stage. A shorter stem is repeated in each branch, which costs less.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from binac_kernels.checks import check_kind, shape_of
from binac_kernels.forest import Forest
from binac_kernels.transfer import upload

CHUNK = 64  # the tokens that the delta rule takes in one step


class Stage(NamedTuple):
    """R runs of L tokens in all, the longest first."""

    rows: Tensor  # [L], the runs end to end
    bounds: Tensor  # [R + 1], where each run starts in `rows`
    host_bounds: Tensor  # the same on the CPU
    origins: Tensor  # [R], the state that each goes on from: a slot in the first stage, else a run of the stage before
    stored: Tensor  # [S], the runs whose last state is kept
    targets: Tensor  # [S], and the slot for each
    # The torch variant pads the runs to whole chunks, and takes every run's first chunk, then every second, and so on.
    chunks: Tensor  # [chunks, size], indices in `rows`. Padding is ~index of its run's last token
    places: Tensor  # [L], where each token lies in the flattened `chunks`
    active: tuple[int, ...]  # how many runs have a first chunk, a second, and so on


class RecurrentLayout(NamedTuple):
    """A forest's T live nodes, which are the rows of the ops' inputs."""

    width: int  # of the convolution
    slots: int  # the fewest slots that a pool can have. If that is 1, the ops need no pool
    roots: Tensor  # [trees], the source of each tree of live nodes
    line: Tensor  # a row, or T + an index into the roots' flattened tails
    windows: Tensor  # [T], where the `width` entries of `line` start that end with each row
    tails: Tensor  # [S, width - 1], entries like those of `line`, for the sequences that have a target
    targets: Tensor  # [S]
    stages: tuple[Stage, ...]
    outputs: Tensor  # [T], where each row lies in all stages' `rows`, end to end


class _Run(NamedTuple):
    origin: int
    rows: np.ndarray


def recurrent_layout(
    forest: Forest,
    live: Tensor | None = None,
    sources: Tensor | None = None,
    targets: Tensor | None = None,
    *,
    width: int,
    device: torch.device | str,
) -> RecurrentLayout:
    """Index `forest` for `delta_rule`, and for `convolve` with `width` taps, on `device`.

    `live` (bool [N], all by default) marks the nodes to compute, and must include their descendants. A sequence's live
    nodes go on from the state in the slot `sources[sequence]`, and the state after its last node is written to the slot
    `targets[sequence]`. Both are int64 [sequences], and 0 by default. Slot 0 holds zeros, and is never written.
    """
    if not isinstance(forest, Forest):
        raise ValueError(f"forest must come from pack_forest, not be a {type(forest).__name__}")
    check_kind("an integer", width=width)
    if width < 2:
        raise ValueError(f"width must be at least 2, not {width}")
    sequences = len(forest.offsets) - 1
    is_live = _column("live", live, len(forest), torch.bool, True)
    source = _column("sources", sources, sequences, torch.int64, 0)
    target = _column("targets", targets, sequences, torch.int64, 0)
    parents, source_of, ends = _live_trees(forest, is_live, source, target)
    stored = np.flatnonzero(target)
    line, windows, tails = _line(parents, ends[stored], width)
    runs, run_of = _runs(parents, source_of, ends[stored])

    def on_device(table: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(np.ascontiguousarray(table, np.int64)), torch.device(device))

    stages, rank = [], np.empty(0, np.int64)
    kept = np.array([run_of[end] for end in ends[stored].tolist()], np.int64).reshape(-1, 2)
    outputs, done = np.empty(len(parents), np.int64), 0
    for level, unsorted in enumerate(runs):
        order = np.argsort([-len(run.rows) for run in unsorted], kind="stable")
        origins, lengths = np.array([(unsorted[i].origin, len(unsorted[i].rows)) for i in order]).T
        origins, rank = rank[origins] if level else origins, np.argsort(order)
        rows, bounds = np.concatenate([unsorted[i].rows for i in order]), np.append(0, np.cumsum(lengths))
        outputs[rows], done = done + np.arange(len(rows)), done + len(rows)
        chunks, places, active = _chunks(bounds)
        here = kept[:, 0] == level
        tables = origins, rank[kept[here, 1]], target[stored][here], chunks, places
        stages.append(
            Stage._make([on_device(rows), on_device(bounds), torch.from_numpy(bounds), *map(on_device, tables), active])
        )
    slots = int(max(source_of.max(initial=0), target.max(initial=0))) + 1
    tables = source_of[parents < 0], line, windows, tails, target[stored]
    return RecurrentLayout._make([width, slots, *map(on_device, tables), tuple(stages), on_device(outputs)])


def _column(name: str, given: Tensor | None, length: int, dtype: torch.dtype, default: int) -> np.ndarray:
    check_kind("a tensor or None", **{name: given})
    if given is None:
        return np.full(length, default)
    if given.dtype != dtype or given.shape != (length,):
        raise ValueError(f"{name} must be {dtype} {[length]}, not {given.dtype} {shape_of(given)}")
    if ((values := given.numpy(force=True)) < 0).any():
        raise ValueError(f"{name} must not be negative")
    return values


def _live_trees(
    forest: Forest, live: np.ndarray, sources: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's parent row or -1, each row's source, and each sequence's last row or -1."""
    above, nodes, offsets = forest.parents.numpy(), forest.nodes.numpy(), forest.offsets.numpy()
    row_of = np.append(np.where(live, np.cumsum(live) - 1, -1), -1)
    if (broken := np.flatnonzero(~live & (row_of[above] >= 0))).size:
        raise ValueError(f"every descendant of a live node must be live, but node {broken[0]} is not")
    rows, lengths = row_of[nodes], np.diff(offsets)
    rows, given = rows[rows >= 0], np.repeat(sources, lengths)[rows >= 0]
    source_of = np.empty(live.sum(), np.int64)
    source_of[rows] = given
    if (source_of[rows] != given).any():
        raise ValueError("sequences that share a live node must have the same source")
    parents = row_of[above[live]]
    if ((parents < 0) & (above[live] >= 0) & (source_of == 0)).any():
        raise ValueError("the forest has context nodes, so sources must say which slots hold the states after them")
    ends = np.where(lengths > 0, row_of[np.append(nodes, -1)[offsets[1:] - 1]], -1)
    if (ends[targets > 0] < 0).any() or len(np.unique(targets[targets > 0])) < np.count_nonzero(targets):
        raise ValueError("a sequence with a target must have a live node, and no two may have the same target")
    return parents, source_of, ends


def _line(parents: np.ndarray, ends: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the layout's `line` and `windows`, and the `tails` that end with these rows."""
    count, roots = len(parents), np.flatnonzero(parents < 0)
    before = np.append(parents, count - 1 + np.arange(len(roots) * (width - 1)))
    before[roots] = count - 1 + (width - 1) * np.arange(1, len(roots) + 1)
    taps = np.empty((count, width), np.int64)
    taps[:, -1] = np.arange(count)
    for tap in reversed(range(width - 1)):
        taps[:, tap] = before[taps[:, tap + 1]]
    listed = np.ones(taps.shape, bool)
    listed[:, :-1] = (taps[:, -2] != taps[:, -1] - 1)[:, None]  # a chain starts here
    return taps[listed], np.cumsum(listed.sum(1)) - width, taps[ends, 1:]


def _runs(
    parents: np.ndarray, source_of: np.ndarray, ends: np.ndarray
) -> tuple[list[list[_Run]], dict[int, tuple[int, int]]]:
    """Return each stage's runs, and the stage and the index of the run that ends with a row."""
    children = np.bincount(parents[parents >= 0], minlength=len(parents))
    needed = children == 0
    needed[ends] = True
    stops = (np.flatnonzero(needed | (children > 1)) + 1).tolist()
    stages: dict[int, list[_Run]] = defaultdict(list)
    run_of: dict[int, tuple[int, int]] = {}
    stems: dict[int, tuple[int, _Run]] = {}  # by a row: the stage of its children's runs, and how those begin
    for start, stop in zip([0, *stops], stops, strict=False):
        level, stem = stems.get(int(parents[start])) or (0, _Run(source_of[start], parents[:0]))
        run = _Run(stem.origin, np.append(stem.rows, np.arange(start, stop)))
        long, index = len(run.rows) >= CHUNK, len(stages[level])
        if long or needed[stop - 1]:
            run_of[stop - 1] = level, index
            stages[level].append(run)
        stems[stop - 1] = (level + 1, _Run(index, parents[:0])) if long else (level, run)
    return list(stages.values()), run_of


def _chunks(bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    """Return a stage's `chunks`, `places` and `active`."""
    lengths = np.diff(bounds)
    size = min(CHUNK, lengths[0])
    steps, runs = np.nonzero(np.arange(0, lengths[0], size)[:, None] < lengths)
    chunks = (bounds[runs] + steps * size)[:, None] + np.arange(size)
    real = chunks < bounds[runs + 1, None]
    places = np.empty(bounds[-1], np.int64)
    places[chunks[real]] = np.flatnonzero(real)
    return np.where(real, chunks, -bounds[runs + 1, None]), places, tuple(np.bincount(steps).tolist())
