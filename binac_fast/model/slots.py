"""Which adapters a decoder's projections hold working copies of."""

from collections.abc import Mapping, Sequence

from binac_fast.model.backends import Linear
from binac_fast.model.lora import Adapter

NO_ADAPTER = -1


class AdapterSlots:
    def __init__(self, layers: Sequence[Mapping[str, Linear]]) -> None:
        self._layers = layers
        self._held: dict[Adapter, tuple[int, int]] = {}  # its slot and the label loaded, least recently used first
        self.rank = self.count = 0
        self.epoch = 0  # changes when the weights move in memory, which ends every CUDA graph

    def reserve(self, rank: int, count: int) -> None:
        """Have at least `count` slots of this rank."""
        if rank == self.rank and count <= self.count:
            return
        self._held.clear()
        self.rank, self.count, self.epoch = rank, count, self.epoch + 1
        for layer in self._layers:
            for linear in layer.values():
                linear.reserve(rank, count)

    def hold(self, adapters: Sequence[Adapter | None]) -> list[int]:
        """Each one's slot, with its present weights in it. They stay until the next call."""
        wanted = dict.fromkeys(adapter for adapter in adapters if adapter)
        if len(ranks := {adapter.rank for adapter in wanted}) > 1:
            raise ValueError(f"the adapters of one batch must have one rank, not {sorted(ranks)}")
        if wanted:
            self.reserve(ranks.pop(), len(wanted))
        for adapter in wanted:
            slot, label = self._held.pop(adapter, None) or (self._vacate(wanted), None)
            if label != adapter.label:
                for linears, loras in zip(self._layers, adapter.layers, strict=True):
                    for name, linear in linears.items():
                        linear.load(slot, loras[name])
            self._held[adapter] = slot, adapter.label
        return [self._held[adapter][0] if adapter else NO_ADAPTER for adapter in adapters]

    def release(self, adapter: Adapter) -> None:
        self._held.pop(adapter, None)

    def _vacate(self, wanted: Mapping[Adapter, None]) -> int:
        if free := set(range(self.count)) - {slot for slot, _ in self._held.values()}:
            return min(free)
        return self._held.pop(next(adapter for adapter in self._held if adapter not in wanted))[0]
