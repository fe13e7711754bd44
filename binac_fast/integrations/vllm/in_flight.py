"""Calls to a server, several at a time. They go on while the trainer grades or updates."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from queue import Empty, PriorityQueue, SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class InFlight(Generic[T]):
    _threads: ThreadPool | None

    def __init__(self, threads: int) -> None:
        self._size, self._numbers = threads, itertools.count()
        self._reset()

    def add(self, priority: int, call: Callable[[], T]) -> None:
        """Of the calls that wait for a thread, the one with the lowest priority goes first."""
        waiting, put = self._waiting, self._answers.put
        waiting.put((priority, next(self._numbers), call))
        # Unlike an executor's, these threads hold up neither an error nor Ctrl-C until every call has ended.
        self._threads = self._threads or ThreadPool(self._size)
        self._threads.apply_async(lambda: waiting.get()[2](), callback=put, error_callback=put)
        self.count += 1

    def finished(self, seconds: float) -> list[T]:
        """The results that have come, after waiting this long for the first. A call's error is raised."""
        results: list[T] = []
        with suppress(Empty):
            while True:
                answer = self._answers.get(block=not results, timeout=seconds)
                self.count -= 1
                if isinstance(answer, BaseException):
                    raise answer
                results.append(answer)
        return results

    def drop(self) -> None:
        """Calls that have begun run on, unheard."""
        if self._threads:
            self._threads.terminate()
        self._reset()

    def _reset(self) -> None:
        self.count = 0  # of the calls whose results were not taken yet
        self._threads = None
        self._waiting: PriorityQueue[tuple[int, int, Callable[[], T]]] = PriorityQueue()
        self._answers: SimpleQueue[T | BaseException] = SimpleQueue()
