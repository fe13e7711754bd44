"""Bring paths into the KV cache, computing only the tokens that it lacks."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from binac_fast.model.decoder import Decoder
from binac_fast.model.layer import Store
from binac_fast.model.lora import BASE, Adapter
from binac_fast.engine.kv_cache import PrefixCache
from binac_fast.engine.path import Path, pack_paths
from binac_kernels.attention import TreeLayout, tree_attention, tree_layout
from binac_kernels.transfer import upload


class Prefill:
    def __init__(self, decoder: Decoder, cache: PrefixCache, chunk_tokens: int) -> None:
        self.decoder, self.cache, self.chunk_tokens = decoder, cache, chunk_tokens
        self.computed = 0  # tokens run through the decoder so far

    @torch.no_grad()
    def __call__(
        self, paths: Sequence[Path], adapter: Adapter | None, spare: int = 0, in_use: Iterable[np.ndarray] = ()
    ) -> list[np.ndarray]:
        """Each path's slots, followed by `spare` empty ones."""
        claim = self.cache.claim(paths, spare, in_use)
        routes = [claim.forest.path(index).numpy() for index in range(len(paths))]
        base = claim.forest.labels.numpy() == BASE
        # No base token follows an adapted one, and parents precede children: each chunk finds its ancestors cached.
        for mask, acting in ((claim.missing & base, None), (claim.missing & ~base, adapter)):
            nodes = np.flatnonzero(mask)
            for start in range(0, len(nodes), self.chunk_tokens):
                self._compute(paths, routes, nodes[start : start + self.chunk_tokens], claim.slots, acting)
        rows = [claim.slots[route] for route in routes]
        for path, row in zip(paths, rows, strict=True):
            self.cache.remember(path, row)
        return [np.concatenate(pair) for pair in zip(rows, claim.spare, strict=True)]

    def _compute(
        self,
        paths: Sequence[Path],
        routes: list[np.ndarray],
        nodes: np.ndarray,
        slots: np.ndarray,
        adapter: Adapter | None,
    ) -> None:
        """Run these nodes of the claim's forest, in a smaller forest of the paths that lead to them."""
        device = self.decoder.runtime.device
        wanted = np.zeros(len(slots), dtype=bool)
        wanted[nodes] = True
        hits = (np.flatnonzero(wanted[route]) for route in routes)
        ends = {index: depths[-1] + 1 for index, depths in enumerate(hits) if len(depths)}
        forest = pack_paths([paths[index].head(end) for index, end in ends.items()])
        origin = np.empty(len(forest), dtype=np.int64)
        origin[forest.nodes.numpy()] = np.concatenate([routes[index][:end] for index, end in ends.items()])
        live, homes = torch.from_numpy(wanted[origin]), torch.from_numpy(slots[origin])
        attend = partial(attend_tree, self.decoder, self.cache, tree_layout(forest, live, homes, device=device))
        tokens, positions, targets = upload(torch.stack([forest.tokens, forest.positions, homes])[:, live], device)
        self.decoder(tokens, positions, attend, adapter, store=Store(self.cache.layers, targets), keep=targets[:0])
        self.computed += len(nodes)


def attend_tree(
    decoder: Decoder, cache: PrefixCache, layout: TreeLayout, layer: int, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    spec = decoder.spec
    return tree_attention(
        q,
        k,
        v,
        layout,
        context=cache.layers[layer],
        scale=spec.attention_scale,
        softcap=spec.attention_softcap,
        window=spec.windows[layer],
        backend=decoder.runtime.backend,
    )
