"""Compute the KV that the cache lacks for some paths, each shared token once."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from binac_fast.engine.kv_cache import Lease, PrefixCache
from binac_fast.engine.memory import TokenBudget
from binac_fast.engine.path import pack_paths
from binac_fast.model.decoder import Decoder
from binac_fast.model.layer import Store
from binac_fast.model.lora import BASE, Adapter
from binac_kernels.transfer import upload


class Prefill:
    def __init__(self, decoder: Decoder, cache: PrefixCache, chunk_tokens: int) -> None:
        self.decoder, self.cache = decoder, cache
        self.chunk = TokenBudget(chunk_tokens, "a single token of a context")

    @torch.no_grad()
    def __call__(self, leases: Sequence[Lease], adapters: Iterable[Adapter | None] = ()) -> None:
        """`leases` are the latest, in the order of their making, and `adapters` all that act on their paths."""
        by_label = {BASE: None} | {adapter.label: adapter for adapter in adapters if adapter}
        try:
            self.chunk.fit(lambda: self._in_chunks(leases, by_label))
        except BaseException:
            self.cache.abandon(leases)
            raise

    def _in_chunks(self, leases: Sequence[Lease], by_label: dict[int, Adapter | None]) -> None:
        # Each piece is a lease, and the part of its path to compute. A piece's ancestors are cached or in earlier ones.
        pieces: list[tuple[Lease, int, int]] = []
        room = self.chunk.tokens
        for lease in leases:
            start = lease.hit
            while start < len(lease.path):
                end = min(len(lease.path), start + room)
                pieces.append((lease, start, end))
                start, room = end, room - (end - start)
                if not room:
                    self._compute(pieces, by_label)
                    pieces, room = [], self.chunk.tokens
        if pieces:
            self._compute(pieces, by_label)

    def _compute(self, pieces: list[tuple[Lease, int, int]], by_label: dict[int, Adapter | None]) -> None:
        decoder, device = self.decoder, self.decoder.runtime.device
        forest = pack_paths([lease.path.head(end) for lease, _, end in pieces])
        nodes, homes, live = forest.nodes.numpy(), np.empty(len(forest), np.int64), np.empty(len(forest), bool)
        homes[nodes] = np.concatenate([lease.slots[:end] for lease, _, end in pieces])
        live[:] = False
        live[nodes[np.concatenate([np.arange(end) >= start for _, start, end in pieces])]] = True

        labels, owners = np.unique(forest.labels.numpy()[live], return_inverse=True)
        acting = [by_label[label] for label in labels.tolist()]
        adapter: Adapter | torch.Tensor | None = acting[0]
        if len(acting) > 1:
            adapter = upload(torch.from_numpy(np.array(decoder.slots.hold(acting), np.int32)[owners]), device)
        table = np.stack([forest.tokens.numpy(), forest.positions.numpy(), homes])[:, live]
        tokens, positions, targets = upload(torch.from_numpy(np.ascontiguousarray(table)), device)
        attend = decoder.backend.prefill_attention(
            forest, torch.from_numpy(live), torch.from_numpy(homes), self.cache.layers
        )
        decoder(tokens, positions, attend, adapter, store=Store(self.cache.layers, targets), keep=targets[:0])
