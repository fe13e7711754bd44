"""Gives the stubbed device a GPU's pace: a decode pass takes 3 ms, during which the host is free."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, Protocol
from unittest.mock import patch

from bench.inputs import random_prompts
from bench.ours import Ours
from bench.ragged import RaggedReplies
from bench.stubbed import stubbed_binac
from bench.workloads import Trees
from binac_fast.engine.decode import DecodeBatch
from binac_fast.engine.scheduler import Scheduler
from binac_fast.rollout.beside import LONG_JOB

PASS_SECONDS = 0.003
GPU_DEFAULTS = {"max_staleness": 1, "cache_tokens": 600_000, "micro_batch_tokens": 16_384, "decode_rows": 256}


class Clock(Protocol):
    """The module `time` is one."""

    def perf_counter(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class ProcessorClock:
    """Counts this process's work and skips its waits, so that other load on the machine matters little."""

    def __init__(self) -> None:
        self._slept = 0.0

    def perf_counter(self) -> float:
        return time.process_time() + self._slept

    def sleep(self, seconds: float) -> None:
        self._slept += seconds


class PacedDevice:
    """Prefill, scoring and the update take no time on it, so it hides none of the host's work behind those."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._free_at = self._left_at = clock.perf_counter()  # the queued passes' end; the last round's, on the host
        self.outside = 0.0  # the host's seconds outside the scheduler's rounds
        self.idle = 0.0  # those of them in which no pass was queued

    def stubs(self) -> list[tuple[Any, str, Any]]:
        clock, results, advance = self._clock, DecodeBatch.results, Scheduler.advance

        def replay() -> None:
            self._free_at = max(self._free_at, clock.perf_counter()) + PASS_SECONDS
            clock.sleep(0)  # a graph's replay also gives up the GIL

        def capture(batch: DecodeBatch) -> None:
            batch._graph = SimpleNamespace(replay=replay)

        def wait(batch: DecodeBatch) -> Any:
            clock.sleep(max(self._free_at - clock.perf_counter(), 0))
            return results(batch)

        def counting(scheduler: Scheduler, *rest: Any) -> Any:
            now = clock.perf_counter()
            self.outside += now - self._left_at
            self.idle += max(now - max(self._left_at, self._free_at), 0)
            finished = advance(scheduler, *rest)
            self._left_at = clock.perf_counter()
            return finished

        return [(DecodeBatch, "capture", capture), (DecodeBatch, "results", wait), (Scheduler, "advance", counting)]


@contextmanager
def paced_binac(trees: Trees, steps: int, clock: Clock = time, **settings: Any) -> Iterator[tuple[Ours, PacedDevice]]:
    """Bi-NAC under a GPU's default settings, with ragged replies and new prompts for `steps` steps."""
    prompts = random_prompts((steps + 1) * trees.count, trees.prompt)
    with stubbed_binac(trees, prompts, range(3, 300), **GPU_DEFAULTS | settings) as (ours, _), ExitStack() as stack:
        RaggedReplies(ours)
        stack.enter_context(patch.dict(LONG_JOB, cpu=LONG_JOB["cuda"]))
        device = PacedDevice(clock)
        for stub in device.stubs():
            stack.enter_context(patch.object(*stub))
        yield ours, device
