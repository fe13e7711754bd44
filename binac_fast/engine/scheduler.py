"""Continuous batching: rows join as others finish, as far as the batch and the KV cache have room."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from binac_fast.errors import UserError
from binac_fast.model.chat import Context
from binac_fast.model.lora import BASE, Adapter, Scope
from binac_fast.engine.decode import ROUND, DecodeBatch, Seat
from binac_fast.engine.path import Path
from binac_fast.engine.prefill import Prefill
from binac_fast.engine.request import Completion, Stops


@dataclass(eq=False)
class _Row:
    context: Context
    adapter: Adapter | None
    temperature: float
    path: Path  # the context without its last token, which the first decode step feeds
    uniform: np.ndarray  # drawn up front, so that a reply does not depend on the rows beside it
    limit: int
    completion: Completion = field(default_factory=Completion)
    slots: np.ndarray = field(init=False)  # for the context and the whole reply

    @property
    def made(self) -> int:
        return len(self.completion.ids)

    @property
    def left(self) -> int:
        return 0 if self.completion.stopped else self.limit - self.made

    def seat(self, adapter_slot: int) -> Seat:
        token = (self.completion.ids or self.context.ids)[-1]
        return Seat(self.slots, len(self.context.ids) + self.made, token, adapter_slot, self.temperature)


def gap_limit(dtype: torch.dtype) -> float:
    """The largest mean |Δ log-prob| between two computations of the same tokens that rounding explains."""
    return 2e-3 if dtype == torch.float32 else 0.15


class LocalSampler:
    gap_advice = "run with --kernels torch"
    local = True

    def __init__(self, prefill: Prefill, stops: Stops, scope: Scope, max_rows: int) -> None:
        self.prefill, self.stops, self.scope, self.max_rows = prefill, stops, scope, max_rows
        self.decoder, self.cache = prefill.decoder, prefill.cache
        self.positions, self.gap_limit = self.cache.capacity, gap_limit(self.decoder.runtime.dtype)
        self.use_graphs = self.decoder.runtime.fused
        self._graphs: dict[tuple[int, int], DecodeBatch] = {}
        self._epoch = self.decoder.slots.epoch
        self._capture_on: Any = ()

    def sample(
        self,
        contexts: Sequence[Context],
        adapter: Adapter | None,
        max_tokens: int,
        temperature: float,
        rng: np.random.Generator,
    ) -> list[Completion]:
        label = adapter.label if adapter else BASE
        rows = []
        for context in contexts:
            path = Path.of(context.ids[:-1], context.header if self.scope == "reply" else 0, label)
            rows.append(
                _Row(context, adapter, temperature, path, rng.random(max_tokens + ROUND, dtype=np.float32), max_tokens)
            )
        width = max((len(row.path) for row in rows), default=0) + max_tokens
        if width > self.cache.capacity:
            raise UserError(f"a conversation of {width} tokens exceeds --cache-tokens ({self.cache.capacity})")

        waiting = deque(sorted(rows, key=lambda row: row.path.key))  # siblings stay neighbours in the batch
        running: list[_Row] = []
        while waiting or running:
            running += self._admit(waiting, running, adapter)
            self._decode(running, width)
            for row in running:
                if not row.left and (self.scope == "all" or adapter is None):
                    # A later turn has this reply as context, under the same weights.
                    whole = Path.of([*row.context.ids, *row.completion.ids[:-1]], 0, label)
                    self.cache.remember(whole, row.slots[: len(whole)])
            running = [row for row in running if row.left]
        return [row.completion for row in rows]

    def close(self) -> None:
        pass

    def _admit(self, waiting: deque[_Row], running: list[_Row], adapter: Adapter | None) -> list[_Row]:
        seats = self.max_rows - len(running)
        if not waiting or seats < min(len(waiting), self.max_rows / 4):  # a few large prefills beat many small ones
            return []
        in_use = [row.slots for row in running]
        room = self.cache.room(in_use)
        joining: list[_Row] = []
        while waiting and len(joining) < seats:
            row = waiting[0]
            room -= len(row.path) - row.path.shared(joining[-1].path if joining else None) + row.limit
            if room < 0:
                break
            joining.append(waiting.popleft())
        if joining:
            claimed = self.prefill([row.path for row in joining], adapter, joining[0].limit, in_use)
            for row, slots in zip(joining, claimed, strict=True):
                row.slots = slots
        return joining

    def _decode(self, rows: list[_Row], width: int) -> None:
        """Run until at least one row has finished."""
        slots = self.decoder.slots.hold([row.adapter for row in rows])
        batch = self._batch(len(rows), width)
        batch.load([row.seat(slot) for row, slot in zip(rows, slots, strict=True)])
        while all(row.left for row in rows):
            uniform = np.stack([row.uniform[row.made : row.made + ROUND] for row in rows])
            for row, (ids, logp) in zip(rows, batch.run(uniform, self.stops.stop_ids), strict=True):
                self._extend(row.completion, ids, logp)

    def _extend(self, completion: Completion, ids: list[int], logp: list[float]) -> None:
        checked = len(completion.ids)
        completion.ids += ids
        completion.logp += logp
        end = self.stops.stop_length(completion.ids, checked)
        if end is not None:
            del completion.ids[end:], completion.logp[end:]
        completion.stopped = end is not None or completion.ids[-1] in self.stops.stop_ids

    def _batch(self, rows: int, width: int) -> DecodeBatch:
        if not self.use_graphs:
            return DecodeBatch(self.decoder, self.cache, rows, width)
        if self._epoch != self.decoder.slots.epoch:
            self._graphs, self._epoch = {}, self.decoder.slots.epoch
        if not self._graphs:  # a memory pool ends with its last graph
            self._capture_on = (
                (torch.cuda.graph_pool_handle(), torch.cuda.Stream()) if self.decoder.runtime.fused else ()
            )
        key = _power_of_two(max(rows, 8)), _power_of_two(max(width, 256))
        if key not in self._graphs:
            batch = DecodeBatch(self.decoder, self.cache, *key)
            batch.capture(*self._capture_on)
            self._graphs[key] = batch
        return self._graphs[key]


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
