"""The prefix KV cache: a pool of one-token slots, and the paths whose KV it holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from binac_fast.model.backends import ModelBackend
from binac_fast.engine.path import Path, pack_paths
from binac_kernels.forest import Forest

SCRATCH = 0  # the slot that the padding rows of a decode batch write to


@dataclass(frozen=True, eq=False)
class Claim:
    forest: Forest  # the claimed paths first, then the cached ones
    slots: np.ndarray  # a node each
    missing: np.ndarray  # a node each: claimed, but its KV is yet to be computed
    spare: np.ndarray  # [paths, spare]: empty slots for what each path goes on to generate


class PrefixCache:
    """A lookup packs the new paths into one forest with the cached ones: a node that both reach is a hit.

    Nothing is locked or released. Slots stay valid until the next `claim`, and through it if named in `in_use`.
    """

    def __init__(self, backend: ModelBackend, capacity: int) -> None:
        self.capacity = capacity
        self.layers = [backend.pool(capacity + 1) for _ in range(backend.spec.layers)]
        self._entries: dict[bytes, tuple[Path, np.ndarray]] = {}  # least recently used first

    def clear(self) -> None:
        self._entries.clear()

    def remember(self, path: Path, slots: np.ndarray) -> None:
        self._entries.pop(path.key, None)
        self._entries[path.key] = path, slots

    def room(self, in_use: Iterable[np.ndarray]) -> int:
        """How many slots a claim can have, if everything else is evicted."""
        return int((~self._mask(in_use)).sum())

    def claim(self, paths: Sequence[Path], spare: int = 0, in_use: Iterable[np.ndarray] = ()) -> Claim:
        cached = list(self._entries.values())
        forest = pack_paths([*paths, *(path for path, _ in cached)])
        claimed_nodes, cached_nodes = np.split(forest.nodes.numpy(), [int(forest.offsets[len(paths)])])
        slots = np.full(len(forest), SCRATCH)
        if cached:
            slots[cached_nodes] = np.concatenate([held for _, held in cached])
        claimed = np.zeros(len(forest), dtype=bool)
        claimed[claimed_nodes] = True
        missing = claimed & (slots == SCRATCH)
        count = int(missing.sum())
        free = self._allocate(count + spare * len(paths), self._mask([*in_use, slots[claimed]]))
        slots[missing] = free[:count]
        return Claim(forest, slots, missing, free[count:].reshape(len(paths), spare))

    def _allocate(self, count: int, taken: np.ndarray) -> np.ndarray:
        """The lowest free slots, once the newest entries that leave room for them have been kept."""
        room = int((~taken).sum()) - count
        if room < 0:
            raise RuntimeError(f"the KV cache of {self.capacity} tokens is {-room} too small for this claim")
        for key, (_, slots) in reversed(list(self._entries.items())):
            own = slots[~taken[slots]]
            if len(own) <= room:
                taken[own] = True
                room -= len(own)
            else:
                del self._entries[key]
        return np.flatnonzero(~taken)[:count]

    def _mask(self, groups: Iterable[np.ndarray]) -> np.ndarray:
        mask = np.zeros(self.capacity + 1, dtype=bool)
        mask[SCRATCH] = True
        for slots in groups:
            mask[slots] = True
        return mask
