"""An event loop that runs only when asked, and gives each task a place in its problem's tree."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from itertools import count
from typing import Any


@dataclass(frozen=True)
class Place:
    """A task's position in its problem's tree, which seeds what it samples.

    A task numbers its requests and its child tasks as it makes them, so no number depends on the scheduling.
    """

    path: tuple[int, ...]
    texts: list[Sequence[int]] = field(default_factory=list)  # the tree's replies, which grow as they are sampled
    _numbers: Iterator[int] = field(default_factory=lambda: count(1))  # not 0: a seed ignores trailing zeros
    _draws: Iterator[int] = field(default_factory=lambda: count(1))

    def child(self) -> "Place":
        return Place((*self.path, next(self._numbers)), self.texts)

    def draw(self) -> "Place":
        """Return a place that is the same on all ranks, even if they have made different numbers of children."""
        return Place((*self.path, 0, next(self._draws)))


PLACE: ContextVar[Place] = ContextVar("place")


class Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self._woken = False
        self.set_exception_handler(lambda *_: None)  # a rollout's first error is raised, and its siblings' are not news

    def create_task(self, coro: Any, *, context: Any = None, **options: Any) -> "asyncio.Task[Any]":
        return self.spawn(coro, PLACE.get().child(), **options)

    def spawn(self, coroutine: Coroutine[Any, Any, Any], place: Place, **options: Any) -> "asyncio.Task[Any]":
        context = copy_context()
        context.run(PLACE.set, place)
        return super().create_task(coroutine, context=context, **options)

    def call_soon(self, callback: Callable[..., object], *arguments: Any, **options: Any) -> asyncio.Handle:  # type: ignore[override]
        self._woken = True
        return super().call_soon(callback, *arguments, **options)

    def call_soon_threadsafe(self, callback: Callable[..., object], *arguments: Any, **options: Any) -> asyncio.Handle:  # type: ignore[override]
        handle = super().call_soon_threadsafe(callback, *arguments, **options)
        self._woken = True  # only now, or `settle` could clear it before the callback is there
        return handle

    def settle(self, seconds: float = 0.0) -> None:
        """Run until every task waits. First run for `seconds`, for tasks that wait on their own timer or socket."""
        outer = asyncio._get_running_loop()  # a notebook's, beside which asyncio runs no other
        asyncio._set_running_loop(None)
        try:
            if seconds:
                self.call_later(seconds, self.stop)
                self.run_forever()
            while self._woken:
                self._woken = False
                self.stop()
                self.run_forever()
        finally:
            asyncio._set_running_loop(outer)
