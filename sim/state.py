"""What the simulated device holds, and what it has seen."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from threading import get_ident
from typing import TYPE_CHECKING

from sim.cards import CARDS, Card

if TYPE_CHECKING:
    from sim.graphs import Graph
    from sim.launches import Launch


class DeviceError(RuntimeError):
    """Something that fails on a GPU, or gives a wrong result there."""


@dataclass
class Device:
    card: Card = CARDS["h100"]
    installed: bool = False
    allocated: int = 0  # bytes
    peak: int = 0
    captures: dict[int, Graph] = field(default_factory=dict)  # in progress, by thread
    # Of "ops", "kernels", "captures", "replays", "syncs", "blocking copies" and "non-blocking copies".
    counts: Counter[str] = field(default_factory=Counter)
    launches: dict[str, Launch] = field(default_factory=dict)  # one for each kernel that Triton would compile
    sync_debug_mode: int | str = 0  # as in `torch.cuda.set_sync_debug_mode`

    @property
    def capturing(self) -> Graph | None:
        return self.captures.get(get_ident())

    def refuse_in_capture(self, what: str) -> None:
        if self.capturing is not None:
            raise DeviceError(f"{what} is not permitted while a stream is capturing")

    def refuse_to_wait(self, what: str) -> None:
        self.refuse_in_capture(what)
        if self.sync_debug_mode in (2, "error"):
            raise DeviceError(f"called a synchronizing CUDA operation: {what}")

    def summary(self) -> str:
        counts = "".join(f"{count:,} {name}, " for name, count in sorted(self.counts.items()))
        return f"simulated {self.card.name}: {counts}peak {self.peak / 2**20:,.0f} MiB"


device = Device()
