"""What a sampler is asked for, and how it answers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from binac_fast.model.chat import Context
from binac_fast.model.lora import Adapter
from binac_fast.types import SamplingParams


@dataclass(eq=False)
class Request:
    context: Context
    adapter: Adapter | None  # whose weights must stay as they are until the request is finished
    params: SamplingParams
    seed: Sequence[int]  # with the weights, it alone decides the reply
    priority: int = 0  # the lowest goes first
    related: Sequence[Sequence[int]] = ()  # token sequences that the reply may repeat, to draft from

    # The sampler fills in the rest.
    ids: list[int] = field(default_factory=list)  # with the token that ended it
    logp: list[float] = field(default_factory=list)  # at the sampling temperature, or at 1 when greedy
    stopped: bool = False  # False: cut off by the token limit
    computed: int = 0  # tokens of the context that were not in the KV cache here


class Round(NamedTuple):
    finished: list[Request]
    passes: int = 0  # of the decoder here
    rows: int = 0  # live rows, summed over the passes


class Stops(Protocol):
    """What ends a reply."""

    stop_ids: tuple[int, ...]

    def stop_length(self, ids: Sequence[int], checked: int) -> int | None: ...


class Sampler(Protocol):
    positions: int  # of the longest conversation that it can hold
    gap_limit: float  # the largest mean |Δ log-prob| from the trainer's that rounding explains
    gap_advice: str  # for a run that exceeds it

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""

    def submit(self, request: Request) -> None: ...

    def advance(self) -> Round:
        """Work on the unfinished requests for a short while."""

    def make_room(self, tokens: int) -> None:
        """Leave this many slots of the engine's KV cache to the learner."""

    def retire(self, adapter: Adapter) -> None:
        """These weights will not be sampled from again."""

    def clear(self) -> None:
        """Drop the unfinished requests, and release what is held outside this process."""


def gap_limit(dtype: torch.dtype) -> float:
    """The largest mean |Δ log-prob| between two computations of the same tokens that rounding explains."""
    return 2e-3 if dtype == torch.float32 else 0.15


def run_all(sampler: Sampler, requests: Iterable[Request]) -> list[Request]:
    requests = list(requests)
    for request in requests:
        sampler.submit(request)
    while sampler.busy:
        sampler.advance()
    return requests
