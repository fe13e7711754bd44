"""SIGINT and SIGTERM as a request to stop: what is finished is saved at once, whatever the main thread is doing."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

STOPS = (signal.SIGINT, signal.SIGTERM)
GRACE_SECONDS = 5.0  # after SIGTERM, for work that is nearly done
INTERRUPTS = 5  # a second apart; code that outlasts them is in a C call, or swallows KeyboardInterrupt

_active: list["StopRequests"] = []


class StopRequests:
    """A context in which the loop is to stop once `received` is set.

    Python runs a handler only between the main thread's bytecodes, so a second thread hears the signal and calls
    `save`, which returns the line to exit with. SIGTERM and a second SIGINT then end what is `interruptible`.
    """

    def __init__(self, save: Callable[[], str]) -> None:
        self.received: int | None = None
        self._save, self._closed = save, threading.Event()
        self._urgent = self._interruptible = False

    def __enter__(self) -> "StopRequests":
        if threading.current_thread() is threading.main_thread():
            self.received = _active[-1].received if _active else None  # nested contexts share a request
            self._reader, self._writer = socket.socketpair()
            self._reader.setblocking(True)
            self._writer.setblocking(False)
            self._wakeup = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
            self._handlers = {number: signal.signal(number, self._handle) for number in STOPS}
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()
            _active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self in _active:
            self._closed.set()
            self._writer.send(b"\0")
            self._watcher.join()
            self._release()
            if _active:
                _active[-1].received = _active[-1].received or self.received

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Mark work that may hang and whose result can be dropped, so that an urgent signal may interrupt it."""
        try:
            self._interruptible = True
            yield
        finally:
            self._interruptible = False

    def _release(self) -> None:
        _active.remove(self)
        signal.set_wakeup_fd(self._wakeup)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._reader.close()
        self._writer.close()

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.received = self.received or number
        if self._urgent and self._interruptible:
            raise KeyboardInterrupt

    def _next_signal(self) -> int | None:
        """Wait for a stop signal and return its number, or None once the context is left."""
        while number := self._reader.recv(1)[0]:
            if number in STOPS:
                return number
        return None

    def _watch(self) -> None:
        if (first := self._next_signal()) is None:
            return
        self.received = first
        self._save()
        if first == signal.SIGTERM or self._next_signal() == signal.SIGTERM:
            self._closed.wait(GRACE_SECONDS)
        self._urgent = True
        for _ in range(INTERRUPTS):
            if self._closed.is_set():
                return
            signal.pthread_kill(threading.main_thread().ident or 0, first)
            self._closed.wait(1.0)
        if not self._closed.is_set() and not hasattr(sys, "ps1"):  # a notebook has more to lose than this run
            print(self._save(), file=sys.stderr)
            exit_now(128 + first)


def exit_now(status: int) -> NoReturn:
    """End the process at once. An ordinary exit would wait for other threads."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _release_all() -> None:
    """Restore the usual signal handlers in a forked process, so that SIGTERM ends it and does not stop the run."""
    for requests in _active[::-1]:
        requests._release()


os.register_at_fork(after_in_child=_release_all)
