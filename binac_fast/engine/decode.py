"""The decode pass on buffers of a fixed shape. It never reads a value on the host, so a CUDA graph can hold it."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from binac_fast.model.decoder import Decoder
from binac_fast.model.layer import Store
from binac_fast.model.slots import NO_ADAPTER
from binac_fast.engine.kv_cache import SCRATCH, PrefixCache
from binac_kernels.transfer import fill

ROUND = 16  # decode passes between two looks from the host


class Seat(NamedTuple):
    """A row of a decode batch."""

    slots: np.ndarray  # of the KV cache, for each position that the row may reach
    length: int  # counting `token`
    token: int  # about to be fed
    adapter: int  # its slot in the decoder
    temperature: float


IDLE = Seat(np.array([SCRATCH]), 1, 0, NO_ADAPTER, 1.0)


class DecodeBatch:
    """Up to `rows` sequences of up to `width` tokens, each with its own adapter and temperature.

    All that a round's passes need but the tokens is known before it, so the host writes that down as a script. A row
    goes on past its stop token, and what it samples there is dropped.
    """

    def __init__(self, decoder: Decoder, cache: PrefixCache, rows: int, width: int) -> None:
        self.decoder, self.cache = decoder, cache
        self._graph: torch.cuda.CUDAGraph | None = None
        table, lengths = torch.zeros(rows, width, dtype=torch.int32), torch.ones(rows, dtype=torch.int32)
        self.table, self.plan = (t.to(decoder.runtime.device) for t in (table, decoder.backend.plan(table, lengths)))
        with decoder.runtime.device:
            self.tokens = torch.zeros(rows, dtype=torch.int64)
            self.adapters = torch.zeros(rows, dtype=torch.int32)
            self.temperatures = torch.zeros(rows)
            self.script = torch.zeros(ROUND, 4, rows, dtype=torch.int32)  # lengths, positions, slots, random bits
            self.cursor = torch.zeros(1, dtype=torch.int64)
            self.sampled = torch.zeros(ROUND, rows, dtype=torch.int64)
            self.logp = torch.zeros(ROUND, rows)

    def load(self, seats: Sequence[Seat]) -> None:
        seats = [*seats, *[IDLE] * (len(self.table) - len(seats))]
        slots, lengths, tokens, adapters, temperatures = zip(*seats, strict=True)
        self._table = np.full(self.table.shape, SCRATCH, np.int32)
        for row, held in zip(self._table, slots, strict=True):
            row[: len(held)] = held
        self._lengths, self._ends = np.array(lengths, np.int32), np.array([len(held) for held in slots])
        table = torch.from_numpy(self._table)
        fill(self.table, table)
        fill(self.plan, self.decoder.backend.plan(table, torch.from_numpy(self._lengths)))
        for buffer, values in ((self.tokens, tokens), (self.adapters, adapters), (self.temperatures, temperatures)):
            fill(buffer, torch.tensor(values, dtype=buffer.dtype))

    def run(self, uniform: np.ndarray, stop_ids: Collection[int]) -> list[tuple[list[int], list[float]]]:
        """One round, with a random number for each row and pass. Returns each row's new tokens and log-probs."""
        rows = len(uniform)
        left = (self._ends + 1 - self._lengths)[:rows]
        self.begin_round(uniform)
        on_host, passes = self.tokens.is_cpu, 0  # there a look is free, and a smaller batch is faster
        while passes < min(ROUND, left.min() if on_host else left.max()):
            self._graph.replay() if self._graph else self.step()
            passes += 1
            if on_host and any(token in stop_ids for token in self.tokens[:rows].tolist()):
                break
        self._lengths += passes
        results = []
        for ids, logp, most in zip(self.sampled.T.tolist(), self.logp.T.tolist(), left.clip(max=passes), strict=False):
            count = next((n + 1 for n in range(most) if ids[n] in stop_ids), most)
            results.append((ids[:count], logp[:count]))
        return results

    @torch.no_grad()
    def step(self) -> None:
        lengths, positions, slots, bits = self.script.index_select(0, self.cursor)[0]
        store = Store(self.cache.layers, slots)
        logits = self.decoder.decode(self.tokens, positions, self.adapters, store, self.table, lengths, self.plan)
        tokens, logp = self.decoder.backend.sample(logits, bits.view(torch.float32), self.temperatures)
        self.tokens.copy_(tokens)
        self.sampled.index_copy_(0, self.cursor, tokens[None])
        self.logp.index_copy_(0, self.cursor, logp[None])
        self.cursor += 1

    def capture(self, pool: Any, stream: torch.cuda.Stream) -> None:
        """Record the pass in a CUDA graph. Every row is left idle."""
        self.load([])
        self.begin_round(np.zeros((0, ROUND), np.float32))
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step()  # compiles the kernels and makes this stream's cuBLAS workspace: a capture allows neither
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):  # NCCL's watchdog may poll
            self.step()
        self._graph = graph

    def begin_round(self, uniform: np.ndarray) -> None:
        """Write the script. A row that has used up its slots stays at its last position, and writes to scratch."""
        wanted = self._lengths + np.arange(ROUND)[:, None]
        lengths = wanted.clip(max=self._ends)
        slots = np.where(wanted == lengths, self._table[np.arange(len(self._table)), lengths - 1], SCRATCH)
        bits = np.zeros(lengths.shape, np.int32)
        bits[:, : len(uniform)] = uniform.view(np.int32).T
        fill(self.script, torch.from_numpy(np.stack([lengths, lengths - 1, slots, bits], 1, dtype=np.int32)))
        self.cursor.zero_()
