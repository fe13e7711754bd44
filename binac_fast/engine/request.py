"""What a sampler is asked for, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from binac_fast.model.chat import Context
from binac_fast.model.lora import Adapter


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # with the token that ended it
    logp: list[float] = field(default_factory=list)  # at the sampling temperature, or at 1 when greedy
    stopped: bool = False  # False: cut off by the token limit


class Stops(Protocol):
    """What ends a reply."""

    stop_ids: tuple[int, ...]

    def stop_length(self, ids: Sequence[int], checked: int) -> int | None: ...


class Sampler(Protocol):
    positions: int  # of the longest conversation that it can hold
    gap_limit: float  # the largest mean |Δ log-prob| from the trainer's that rounding explains
    gap_advice: str  # for a run that exceeds it
    local: bool  # contexts go through the engine's prefill, which counts the tokens computed

    def sample(
        self,
        contexts: Sequence[Context],
        adapter: Adapter | None,
        max_tokens: int,
        temperature: float,
        rng: np.random.Generator,
    ) -> list[Completion]: ...

    def close(self) -> None:
        """Release what it holds outside this process."""
