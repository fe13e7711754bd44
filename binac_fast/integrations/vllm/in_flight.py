"""Calls to a server, on an event loop in a thread of its own. They go on while the trainer grades or updates."""

import asyncio
import itertools
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, PriorityQueue, SimpleQueue
from typing import Any, Generic, TypeVar

from binac_fast.integrations.background import background_loop

T = TypeVar("T")
THREAD = "rollout server"


class _Loop(asyncio.SelectorEventLoop):
    async def getaddrinfo(self, host: Any, port: Any, **options: Any) -> Any:
        """Resolve without asyncio's threads, which are gone by the time that adapters are unloaded at exit."""
        return socket.getaddrinfo(host, port, **options)


def _loop() -> asyncio.AbstractEventLoop:
    return background_loop(THREAD, _Loop)


def can_wait() -> bool:
    """Return False on the loop's own thread, where the garbage collector may run a finaliser that must not block."""
    return threading.current_thread().name != THREAD


def begin(call: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(call, _loop())


def wait(call: Coroutine[Any, Any, T]) -> T:
    future = begin(call)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


class InFlight(Generic[T]):
    def __init__(self, most: int) -> None:
        self.count = 0  # the calls whose results have not been taken yet
        self._places, self._numbers = asyncio.Semaphore(most), itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()
        self._waiting: PriorityQueue[tuple[int, int, Callable[[], Awaitable[T]]]] = PriorityQueue()
        self._answers: SimpleQueue[T | Exception] = SimpleQueue()

    def add(self, priority: int, call: Callable[[], Awaitable[T]]) -> None:
        """Of the calls that wait for a place, the one with the lowest priority goes first."""
        self.count += 1
        self._waiting.put((priority, next(self._numbers), call))
        _loop().call_soon_threadsafe(self._spawn)

    def finished(self, seconds: float) -> list[T]:
        """Return the results that have come, after waiting this long for the first. A call's error is raised."""
        results: list[T] = []
        with suppress(Empty):
            while True:
                answer = self._answers.get(block=not results, timeout=seconds)
                self.count -= 1
                if isinstance(answer, Exception):
                    raise answer
                results.append(answer)
        return results

    def cancel(self) -> None:
        """Cancel all calls, and wait until their connections are closed, which tells the server to give them up."""
        wait(self._cancel())
        self.count, self._waiting, self._answers = 0, PriorityQueue(), SimpleQueue()

    def _spawn(self) -> None:
        task = asyncio.create_task(self._call_next())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _call_next(self) -> None:
        async with self._places:
            try:
                self._answers.put(await self._waiting.get_nowait()[2]())
            except Exception as error:
                self._answers.put(error)

    async def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
