"""The prefix cache of a model with recurrent layers, which can go on from a token only if it has the state after it.

A state is as large as the KV of a thousand tokens or more. So the cache keeps such snapshots only where a context ends
or forks, and a path is computed again from its deepest one.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from binac_fast.engine.kv_cache import EMPTY, SCRATCH, Lease, PrefixCache, Stretch
from binac_fast.engine.path import TokenPath
from binac_fast.model.decoder import Decoder

LEASE_STATES = 3  # the most slots that a lease needs: its source, its context's snapshot, and its own state
EXTRA_STATES = 1 + LEASE_STATES  # the slots beside the rows' and the snapshots'. One of them is EMPTY
LEAST_FORK = 64  # tokens: a fork that lies closer to the snapshot before it gets none of its own


def new_cache(decoder: Decoder, tokens: int, snapshots: int = 8, rows: int = 0) -> PrefixCache:
    """Return a cache of this many tokens. With recurrent layers, it also has states for the snapshots and the rows."""
    if decoder.recurrent:
        return StateCache(decoder, tokens, max(snapshots, 1), rows)
    return PrefixCache(decoder.kv_pools, tokens)


class StateCache(PrefixCache):
    """A snapshot is known by the KV slot of its last token, and is dropped with that slot at the latest."""

    def __init__(self, decoder: Decoder, capacity: int, snapshots: int, rows: int) -> None:
        self.most_contexts, self._count = snapshots, snapshots + rows + EXTRA_STATES
        self.states = decoder.state_pools(self._count)
        super().__init__(decoder.kv_pools, capacity)

    def clear(self) -> None:
        super().clear()
        self._snapshots = np.zeros(self.capacity + 1, np.int32)  # for each KV slot, the state after it or EMPTY
        self._tokens: dict[int, int] = {}  # the other way round
        self._unused = list(range(self._count - 1, EMPTY, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # snapshots that nothing holds, least recently used first
        self._holds: Counter[int] = Counter()
        self._until_filled: list[int] = []  # what is held only for the next prefill
        self._guesses: set[int] = set()  # snapshots at forks that no path has gone on from yet

    @property
    def state_room(self) -> int:
        """The number of state slots that are unused or can be evicted."""
        return len(self._unused) + len(self._idle)

    def acquire(self, path: TokenPath, spare: int = 0, context: int | None = None) -> Lease | None:
        if self.state_room < LEASE_STATES or (lease := super().acquire(path, spare)) is None:
            return None
        context = len(path) if context is None else min(context, len(path))
        known = np.flatnonzero(self._snapshots[lease.slots[: lease.hit]])
        start = int(known[-1]) + 1 if len(known) else 0
        state = int(self._snapshots[lease.slots[start - 1]]) if start else EMPTY
        forks = start + LEAST_FORK <= lease.hit < context and self.state_room > LEASE_STATES
        self._guesses.discard(state)
        self._hold(state)
        stretches = []
        for end, wanted, shared in (
            (lease.hit, forks, True),
            (context, start < context, True),
            (len(path), spare, False),
        ):
            if wanted:
                stretches.append(
                    Stretch(start, end, state, self._take(int(lease.slots[end - 1]) if shared else SCRATCH))
                )
                self._until_filled.append(state)
                start, state = end, stretches[-1].target
        if forks:
            self._guesses.add(stretches[0].target)
        return replace(lease, stretches=stretches, state=state)

    def filled(self) -> None:
        while self._until_filled:
            self._let_go(self._until_filled.pop())

    def release(self, lease: Lease, longer: TokenPath | None = None) -> None:
        self._let_go(lease.state)
        super().release(lease, longer)

    def abandon(self, leases: Sequence[Lease]) -> None:
        for lease in leases:
            for stretch in lease.stretches:
                self._forget(stretch.target)
        self.filled()
        super().abandon(leases)

    def _give_back(self, slots: np.ndarray) -> None:
        states = self._snapshots[slots]
        for state in states[states != EMPTY].tolist():
            self._forget(state)
        super()._give_back(slots)

    def _take(self, token: int) -> int:
        """Hold a new slot. It will be the snapshot after this KV slot's token, unless that is SCRATCH."""
        if not self._unused:
            self._forget(next(iter(self._idle)))
        state = self._unused.pop()
        if token != SCRATCH:
            self._snapshots[token], self._tokens[state] = state, token
        self._hold(state)
        return state

    def _hold(self, state: int) -> None:
        self._holds[state] += 1
        self._idle.pop(state, None)

    def _let_go(self, state: int) -> None:
        self._holds[state] -= 1
        if state == EMPTY or self._holds[state]:
            return
        if state in self._tokens:
            self._idle[state] = None
            self._idle.move_to_end(state, last=state not in self._guesses)
        else:
            self._unused.append(state)

    def _forget(self, state: int) -> None:
        """Make the slot no snapshot any more. It is unused as soon as nothing holds it."""
        self._snapshots[self._tokens.pop(state, SCRATCH)] = EMPTY
        self._guesses.discard(state)
        if state in self._idle:
            del self._idle[state]
            self._unused.append(state)
