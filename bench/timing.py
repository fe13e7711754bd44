"""Clocks and peak memory. Every side is timed by the same rule, and its fastest call counts."""

import gc
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

from bench.workloads import Workload

T = TypeVar("T")
MOST_REPEATS = 30


def now(work: Workload) -> float:
    if work.cuda:
        torch.cuda.synchronize()
    return time.perf_counter()


def repeats(work: Workload, seconds: float) -> int:
    """How many more calls follow one that took this long."""
    return max(1, min(MOST_REPEATS, int(work.seconds / seconds))) if work.seconds else 0


class Stopwatch:
    """A function, the time of each call so far, and the last call's result. `setup` runs untimed before each."""

    def __init__(self, work: Workload, function: Callable[[], Any], setup: Callable[[], Any] = lambda: None) -> None:
        self.work, self.function, self.setup = work, function, setup
        self.times: list[float] = []
        self.result: Any = None

    @property
    def seconds(self) -> float:
        return min(self.times)

    def start(self) -> "Stopwatch":
        """The first call, and on a GPU a second, since the first compiles."""
        self._calls(1 + self.work.cuda)
        return self

    def repeat(self, benchmark: Any = None) -> "Stopwatch":
        """The further calls, through pytest-benchmark's fixture if it is given."""
        count = repeats(self.work, self.seconds)
        if benchmark is None:
            self._calls(count)
        else:
            benchmark.pedantic(self._call, setup=self._prepare, rounds=max(count, 1))
        return self

    def _calls(self, count: int) -> None:
        for _ in range(count):
            self._prepare()
            self._call()

    def _prepare(self) -> None:
        self.result = None  # freeing it is not the next call's work
        self.setup()

    def _call(self) -> None:
        start = now(self.work)
        self.result = self.function()
        self.times.append(now(self.work) - start)


def simulated() -> bool:
    """Whether this process runs on the simulated device, which a new process does not inherit."""
    return "sim" in sys.modules and sys.modules["sim"].device.installed


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """A fork server's child inherits neither CUDA state nor this process's peak memory."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call it in a new process with this one's device."""
    return function(*arguments) if simulated() else in_new_process(function, *arguments)


def release_memory(work: Workload) -> None:
    """Hand back what is no longer used: on a 24 GB card, two sides do not fit at once."""
    gc.collect()
    if work.cuda:
        torch.cuda.empty_cache()


def peak_bytes(device: str) -> int:
    """Since this process began: its resident memory, or what torch has reserved on the GPU."""
    if device == "cuda":
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
