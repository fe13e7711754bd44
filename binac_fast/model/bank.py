"""The working copies of adapters that a decoder's projections hold, so that one pass can mix adapters."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from binac_fast.model.lora import Adapter, Lora

NO_ADAPTER = -1  # the index for a token on which only the base model acts


class Linear(Protocol):
    """A frozen projection that keeps working copies of several LoRAs, in the precision and layout of its kernels."""

    def reserve(self, rank: int, count: int) -> None:
        """Drop all working copies, and make room for `count` of this rank."""

    def load(self, index: int, lora: Lora) -> None:
        """Copy `lora` to this index. A backward pass through that copy then adds to the gradients of `lora`."""


class AdapterBank:
    """Gives each adapter an index, which is the same in all projections, and keeps the copy there up to date."""

    def __init__(self, layers: Sequence[Mapping[str, Linear]]) -> None:
        """`layers` holds the projections under the same names as `Adapter.layers` holds their LoRAs."""
        self._layers = layers
        # Each adapter's index and the label of the weights that were copied there, least recently used first.
        self._held: dict[Adapter, tuple[int, int]] = {}
        self.rank = self.count = 0
        self.epoch = 0  # changes when the copies move in memory, which makes every CUDA graph invalid

    def reserve(self, rank: int, count: int) -> None:
        """Make sure that there is room for `count` adapters of this rank."""
        if rank == self.rank and count <= self.count:
            return
        self._held.clear()
        self.rank, self.count, self.epoch = rank, count, self.epoch + 1
        for layer in self._layers:
            for linear in layer.values():
                linear.reserve(rank, count)

    def hold(self, adapters: Sequence[Adapter | None]) -> list[int]:
        """Load these adapters' present weights, and return each one's index. It is valid until the next call."""
        wanted = dict.fromkeys(adapter for adapter in adapters if adapter)
        if len(ranks := {adapter.rank for adapter in wanted}) > 1:
            raise ValueError(f"the adapters of one batch must have one rank, not {sorted(ranks)}")
        if wanted:
            self.reserve(ranks.pop(), len(wanted))
        for adapter in wanted:
            index, label = self._held.pop(adapter, None) or (self._vacate(wanted), None)
            if label != adapter.label:
                for linears, loras in zip(self._layers, adapter.layers, strict=True):
                    for name, linear in linears.items():
                        linear.load(index, loras[name])
            self._held[adapter] = index, adapter.label
        return [self._held[adapter][0] if adapter else NO_ADAPTER for adapter in adapters]

    def release(self, adapter: Adapter) -> None:
        self._held.pop(adapter, None)

    def _vacate(self, wanted: Mapping[Adapter, None]) -> int:
        """Return a free index, or else take that of the least recently used adapter that is not wanted."""
        if free := set(range(self.count)) - {index for index, _ in self._held.values()}:
            return min(free)
        return self._held.pop(next(adapter for adapter in self._held if adapter not in wanted))[0]
