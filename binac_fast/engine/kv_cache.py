"""The prefix KV cache: a pool of one-token slots, and a radix tree of the paths whose KV it holds."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from binac_fast.engine.path import TokenPath, common_prefix
from binac_fast.model.decoder import Pool

SCRATCH = 0  # the slot that the padding rows of a decode batch write to
EMPTY = 0  # the state slot that stays zero


@dataclass(eq=False)
class _Node:
    keys: np.ndarray
    slots: np.ndarray
    parent: "_Node | None"
    users: int = 0  # leases that end here or below
    children: dict[int, "_Node"] = field(default_factory=dict)  # by their first key


class Stretch(NamedTuple):
    """The positions of a path that must be computed, and the slots of the recurrent states before and after them."""

    start: int
    end: int
    source: int = EMPTY
    target: int = EMPTY


@dataclass(frozen=True, eq=False)
class Lease:
    """A hold on a path's slots, which nothing evicts until it is released."""

    path: TokenPath
    slots: np.ndarray  # one for each token of the path, and then the spare ones
    hit: int  # how many of the path's tokens were cached already. The holder computes the others' KV
    node: _Node
    stretches: Sequence[Stretch]  # what the holder computes. With recurrent layers, that may begin before `hit`
    state: int = EMPTY  # the slot of the state after the path

    @property
    def missing(self) -> int:
        """How many of the path's tokens the holder computes."""
        return len(self.path) - self.stretches[0].start if self.stretches else 0


class PrefixCache:
    """Decides which slot holds which token. It never looks inside `pools`, which the decoder makes and fills."""

    states: list[list[Tensor]] | None = None  # the pools of recurrent layers, which a `StateCache` has
    most_contexts: float = np.inf  # the number of paths that can always be leased at once beside the sampler's rows

    def __init__(self, make_pools: Callable[[int], list[Pool]], capacity: int) -> None:
        self.capacity = capacity
        self.pools = make_pools(capacity + 1)  # the further slot is SCRATCH
        self._stack = np.empty(capacity, np.int32)  # its first `_free` entries are the empty slots
        self._untouched = 0  # how many entries are still as `clear` wrote them, and need no writing again
        self.clear()

    def clear(self) -> None:
        """Forget everything, and void every lease. This also mends whatever an interrupt has left half done."""
        self._stack[self._untouched :] = np.arange(self.capacity - self._untouched, SCRATCH, -1, dtype=np.int32)
        self._free = self._untouched = self.capacity
        self.room = self.capacity  # the number of slots that are empty or can be evicted
        self._root = _Node(np.empty(0, np.int64), self._stack[:0], None, users=1)
        self._evictable: OrderedDict[_Node, None] = OrderedDict()  # leaves without users, least recently used first

    def acquire(self, path: TokenPath, spare: int = 0, context: int | None = None) -> Lease | None:
        """Lease slots for the path, and `spare` more for the tokens that follow. Return None if there is no room.

        With recurrent layers, a lease with spare slots has a state of its own, and a snapshot is kept after the first
        `context` tokens, by default all.
        """
        node, hit = self._match(self._root, path.keys)
        self._use(node, 1)
        fresh = len(path) - hit
        if fresh + spare > self.room:
            self._use(node, -1)
            return None
        new = self._allocate(fresh + spare)
        slots = np.concatenate([*reversed([above.slots for above in _upwards(node)]), new])
        return Lease(path, slots, hit, self._attach(node, path.keys[hit:], new[:fresh]), [Stretch(hit, len(path))])

    def filled(self) -> None:
        """Take note that every lease's stretches have been computed."""

    def release(self, lease: Lease, longer: TokenPath | None = None) -> None:
        """End a lease. Its path stays cached until the slots are needed.

        If the spare slots now hold the KV of a `longer` path, that stays cached too.
        """
        start, node = len(lease.path), lease.node
        known = end = start
        if longer is not None:
            node, matched = self._match(node, longer.keys[start:])
            known, end = start + matched, len(longer)
            self._use(node, 1)
            self._use(lease.node, -1)
            node = self._attach(node, longer.keys[known:], lease.slots[known:end])
        spare = np.concatenate([lease.slots[start:known], lease.slots[end:]])
        self._give_back(spare)
        self.room += len(spare)
        self._use(node, -1)

    def abandon(self, leases: Sequence[Lease]) -> None:
        """Undo the latest leases, whose KV was never computed."""
        for lease in reversed(leases):
            self.release(lease)
            node, left = lease.node, len(lease.path) - lease.hit
            while left:
                left -= len(node.keys)
                node = self._evict(node)

    def _match(self, node: _Node, keys: np.ndarray) -> tuple[_Node, int]:
        """Return the node below `node` that ends the longest cached prefix of `keys`, and that prefix's length."""
        done = 0
        while done < len(keys) and (child := node.children.get(int(keys[done]))):
            same = common_prefix(child.keys, keys[done:])
            if same < len(child.keys):
                upper = _Node(child.keys[:same], child.slots[:same], node, child.users, {int(child.keys[same]): child})
                child.keys, child.slots, child.parent = child.keys[same:], child.slots[same:], upper
                child = node.children[int(keys[done])] = upper
            node, done = child, done + same
        return node, done

    def _attach(self, parent: _Node, keys: np.ndarray, slots: np.ndarray) -> _Node:
        """Add a node below `parent`. The caller's use of `parent` becomes a use of the new node."""
        if not len(keys):
            return parent
        node = parent.children[int(keys[0])] = _Node(keys, slots, parent, users=1)
        return node

    def _use(self, node: _Node, change: int) -> None:
        for above in _upwards(node):
            self.room += len(above.keys) * (bool(above.users) - bool(above.users + change))
            above.users += change
        self._evictable.pop(node, None)
        if not node.users and not node.children:
            self._evictable[node] = None

    def _allocate(self, count: int) -> np.ndarray:
        while self._free < count:
            self._evict(next(iter(self._evictable)))
        self._untouched = min(self._untouched, self._free - count)
        self._free, self.room = self._free - count, self.room - count
        return self._stack[self._free : self._free + count][::-1].copy()

    def _evict(self, leaf: _Node) -> _Node:
        parent = leaf.parent
        assert parent is not None
        del self._evictable[leaf], parent.children[int(leaf.keys[0])]
        self._give_back(leaf.slots)
        if not parent.users and not parent.children:
            self._evictable[parent] = None
            self._evictable.move_to_end(parent, last=False)
        return parent

    def _give_back(self, slots: np.ndarray) -> None:
        self._stack[self._free : self._free + len(slots)] = slots[::-1]
        self._free += len(slots)


def _upwards(node: _Node | None) -> Iterator[_Node]:
    while node is not None:
        yield node
        node = node.parent
