"""Compute the KV and the recurrent states that the cache lacks for some paths, each shared token once."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from binac_fast.engine.kv_cache import SCRATCH, Lease, PrefixCache
from binac_fast.engine.memory import TokenBudget
from binac_fast.engine.path import LOW_BITS, pack_paths
from binac_fast.model.decoder import Decoder, States
from binac_fast.model.lora import BASE, Adapter
from binac_kernels.transfer import upload


class _Piece(NamedTuple):
    """A part of a lease's path to compute. The tokens before it are cached, or lie in earlier pieces."""

    lease: Lease
    start: int
    end: int
    source: int  # the slots of the recurrent states before and after it
    target: int


class Prefill:
    """The scheduler and the learner have one each, so that when one runs out of memory the other keeps its chunks."""

    def __init__(self, decoder: Decoder, cache: PrefixCache, chunk_tokens: int) -> None:
        self.decoder, self.cache = decoder, cache
        self.chunk = TokenBudget(chunk_tokens, "a single token of a context")

    @torch.no_grad()
    def __call__(self, leases: Sequence[Lease], adapters: Iterable[Adapter | None] = ()) -> None:
        """Fill the leases' new slots. If that fails, the leases are undone.

        `leases` must be the cache's latest, in the order in which they were made. `adapters` must hold every adapter
        that acts on their paths.
        """
        by_label = {BASE: None} | {adapter.label: adapter for adapter in adapters if adapter}
        try:
            self.chunk.fit(lambda: self._in_chunks(leases, by_label))
        except BaseException:
            self.cache.abandon(leases)
            raise
        self.cache.filled()

    def _in_chunks(self, leases: Sequence[Lease], by_label: dict[int, Adapter | None]) -> None:
        pieces: list[_Piece] = []
        room = self.chunk.tokens
        for lease in leases:
            for start, last, source, target in lease.stretches:
                while start < last:
                    end = min(last, start + room)
                    pieces.append(_Piece(lease, start, end, source, target))
                    start, source, room = end, target, room - (end - start)
                    if not room:
                        self._compute(pieces, by_label)
                        pieces, room = [], self.chunk.tokens
        if pieces:
            self._compute(pieces, by_label)
        if self.cache.states:
            copies = [(s.source, s.target) for lease in leases for s in lease.stretches if s.start == s.end]
            _copy_states(self.cache.states, copies)

    def _compute(self, pieces: list[_Piece], by_label: dict[int, Adapter | None]) -> None:
        states = marks = None
        if self.cache.states:
            pieces = _from_known_states(pieces)
            states = States(self.cache.states, *torch.tensor([(p.source, p.target) for p in pieces]).T)
            # One piece may compute again what another reads from the cache, so their tokens must not be merged.
            marks = [(np.arange(p.end) >= p.start) * (1 + p.source) for p in pieces]
        forest = pack_paths([p.lease.path.head(p.end) for p in pieces], marks)
        nodes, slots, live = forest.nodes.numpy(), np.full(len(forest), SCRATCH, np.int64), np.zeros(len(forest), bool)
        held = np.concatenate([p.lease.slots[: p.end] for p in pieces])
        computed = np.concatenate([np.arange(p.end) >= p.start for p in pieces])
        live[nodes[computed]] = True
        if states:  # KV that is cached already stays as it is
            used = ~computed | np.concatenate([np.arange(p.end) >= p.lease.hit for p in pieces])
            nodes, held = nodes[used], held[used]
        slots[nodes] = held

        labels, owners = np.unique(forest.labels.numpy()[live] & LOW_BITS, return_inverse=True)
        acting = [by_label[label] for label in labels.tolist()]
        adapter: Adapter | torch.Tensor | None = acting[0]
        if len(acting) > 1:
            adapter = torch.from_numpy(np.array(self.decoder.bank.hold(acting), np.int32)[owners])
        self.decoder.prefill(forest, torch.from_numpy(live), torch.from_numpy(slots), self.cache.pools, adapter, states)


def _from_known_states(pieces: list[_Piece]) -> list[_Piece]:
    """Let a piece whose source is made in the same pass begin where that piece begins. The forest then merges them."""
    makers: dict[int, _Piece] = {}
    longer = []
    for piece in pieces:
        first = makers.get(piece.source, piece)
        longer.append(piece._replace(start=first.start, source=first.source))
        makers[piece.target] = longer[-1]
    return longer


def _copy_states(states: list[list[torch.Tensor]], copies: list[tuple[int, int]]) -> None:
    if copies:
        sources, targets = upload(torch.tensor(copies), states[0][0].device).T
        for pools in states:
            for pool in pools:
                pool.index_copy_(0, targets, pool.index_select(0, sources))
