"""Streams and events. All work runs at once and in the order given, so a race between streams cannot show."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import get_ident
from typing import Self

import torch

from sim import transfers
from sim.state import DeviceError, device


class Event:
    def __init__(self, *_: object, **__: object) -> None:
        self.time, self.seconds = -1, 0.0

    def record(self, stream: object = None) -> None:
        self.time, self.seconds = next(transfers.clock), time.perf_counter()

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        transfers.synchronize("Event.synchronize", self.time)

    def query(self) -> bool:
        device.refuse_in_capture("Event.query")
        transfers.finish(self.time)
        return True

    def elapsed_time(self, end: Self) -> float:
        """The host's milliseconds, which say nothing about a GPU's."""
        return 1000 * (end.seconds - self.seconds)


class Stream:
    device = torch.device("cuda", 0)

    def __init__(self, *_: object, **__: object) -> None:
        self.cuda_stream = id(self)
        self.workspaces: set[int] = set()  # by thread

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    def wait_stream(self, stream: Self) -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        transfers.synchronize("Stream.synchronize")


DEFAULT = Stream()
_entered: ContextVar[tuple[Stream, ...]] = ContextVar("streams", default=(DEFAULT,))


def current_stream(device: object = None) -> Stream:
    return _entered.get()[-1]


@contextmanager
def use_stream(stream: Stream | None) -> Iterator[None]:
    with stream or current_stream():
        yield


def claim_workspace() -> None:
    """cuBLAS gets a workspace at each thread's first GEMM on a stream, and keeps it even in a graph's pool."""
    stream = current_stream()
    if device.capturing is not None and get_ident() not in stream.workspaces:
        raise DeviceError(
            "cuBLAS's workspace would be allocated inside the capture, whose stream has run no GEMM yet: "
            "warm up on a stream, and pass that one to torch.cuda.graph"
        )
    stream.workspaces.add(get_ident())
