"""Compute the KV that the cache lacks for some paths, each shared token once."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from binac_fast.engine.kv_cache import Lease, PrefixCache
from binac_fast.engine.memory import TokenBudget
from binac_fast.engine.path import pack_paths
from binac_fast.model.decoder import Decoder
from binac_fast.model.lora import BASE, Adapter


class _Piece(NamedTuple):
    """A part of a lease's path to compute. The tokens before it are cached, or lie in earlier pieces."""

    lease: Lease
    start: int
    end: int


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

    def _in_chunks(self, leases: Sequence[Lease], by_label: dict[int, Adapter | None]) -> None:
        pieces: list[_Piece] = []
        room = self.chunk.tokens
        for lease in leases:
            start = lease.hit
            while start < len(lease.path):
                end = min(len(lease.path), start + room)
                pieces.append(_Piece(lease, start, end))
                start, room = end, room - (end - start)
                if not room:
                    self._compute(pieces, by_label)
                    pieces, room = [], self.chunk.tokens
        if pieces:
            self._compute(pieces, by_label)

    def _compute(self, pieces: list[_Piece], by_label: dict[int, Adapter | None]) -> None:
        forest = pack_paths([lease.path.head(end) for lease, _, end in pieces])
        nodes, slots, live = forest.nodes.numpy(), np.empty(len(forest), np.int64), np.zeros(len(forest), bool)
        slots[nodes] = np.concatenate([lease.slots[:end] for lease, _, end in pieces])
        live[nodes[np.concatenate([np.arange(end) >= start for _, start, end in pieces])]] = True

        labels, owners = np.unique(forest.labels.numpy()[live], return_inverse=True)
        acting = [by_label[label] for label in labels.tolist()]
        adapter: Adapter | torch.Tensor | None = acting[0]
        if len(acting) > 1:
            adapter = torch.from_numpy(np.array(self.decoder.bank.hold(acting), np.int32)[owners])
        self.decoder.prefill(forest, torch.from_numpy(live), torch.from_numpy(slots), self.cache.pools, adapter)
