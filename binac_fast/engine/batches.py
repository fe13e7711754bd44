"""Which batch a round runs on: its size, whether it drafts, and on a GPU its CUDA graph."""

import gc
from typing import Any

import torch

from binac_fast.engine.decode import DecodeBatch
from binac_fast.engine.draft import TEXT, DraftBatch
from binac_fast.engine.kv_cache import PrefixCache
from binac_fast.engine.request import Wait, no_wait
from binac_fast.model.decoder import Decoder

FEW_CPU_ROWS = 8  # up to here a CPU's pass is bound by reading the weights, so drafts are nearly free
WORTHWHILE_SPAN = 4  # a GPU's round drafts only if it has room for this many tokens a row, as it must be loaded anew
LEAST_GAIN = 1.15  # if the fastest row makes fewer tokens a pass, drafting pauses, and for longer each time
LONGEST_REST = 16  # rounds


class Batches:
    def __init__(self, decoder: Decoder, cache: PrefixCache, draft_tokens: int) -> None:
        self.decoder, self.cache = decoder, cache
        self.draft_tokens = 0 if cache.states else draft_tokens  # a recurrent state cannot take back a wrong draft
        self._cuda = decoder.runtime.device.type == "cuda"
        self.use_graphs = self._cuda and decoder.runtime.graphs
        self._graphs: dict[tuple[int, int, bool], DecodeBatch] = {}
        self._valid_for = 0, 0  # the graphs' width, and the epoch of the weights' addresses
        self._capture_on: Any = ()
        self._rest = self._resting = 0

    def span(self, rows: int) -> int:
        """Return how many tokens of each row a pass of the next round feeds. More than 1 means that it drafts."""
        span, cheap_rows = self.draft_tokens + 1, self.decoder.runtime.cheap_rows
        if self._resting or rows > (cheap_rows // WORTHWHILE_SPAN if self._cuda else FEW_CPU_ROWS):
            return 1
        return max(min(span, cheap_rows // _bucket(rows)), 1) if self._cuda else span

    def note(self, span: int, gain: float) -> None:
        """Decide whether drafting pauses, after a round in which the fastest row made `gain` tokens a pass."""
        if span > 1:
            self._rest = 0 if gain >= LEAST_GAIN else min(2 * self._rest + 1, LONGEST_REST)
        self._resting = self._rest if span > 1 else max(self._resting - 1, 0)

    def wake(self) -> None:
        """End the pause in drafting, since new rows may repeat more than the last ones did."""
        self._resting = 0

    def get(
        self, rows: int, width: int, span: int, text: int, truncates: bool, before_capture: Wait = no_wait
    ) -> DecodeBatch:
        """Return a batch of at least this size. `text` is the most tokens that a row can draft from."""
        if not self.use_graphs:
            return self._new(rows, width, span, min(text, TEXT), truncates)
        valid_for = max(_bucket(width, 256), self._valid_for[0]), self.decoder.bank.epoch
        key = _bucket(rows), span, truncates
        if valid_for == self._valid_for and key in self._graphs:
            return self._graphs[key]
        before_capture()
        if valid_for != self._valid_for:
            self._graphs, self._valid_for = {}, valid_for
        if self._cuda and not self._graphs:  # a memory pool ends with its last graph
            gc.collect()  # torch reuses streams, and a graph that dies frees the cuBLAS workspace of its stream
            self._capture_on = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        batch = self._new(key[0], valid_for[0], span, min(2 * valid_for[0], TEXT), truncates)
        batch.capture(*self._capture_on)
        self._graphs[key] = batch
        return batch

    def _new(self, rows: int, width: int, span: int, text: int, truncates: bool) -> DecodeBatch:
        if span == 1:
            return DecodeBatch(self.decoder, self.cache, rows, width, truncates)
        return DraftBatch(self.decoder, self.cache, rows, width, truncates, span, text)


def _bucket(size: int, least: int = 8) -> int:
    return 1 << (max(size, least) - 1).bit_length()
