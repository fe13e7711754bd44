"""CUDA graphs. A capture runs nothing and notes each launch with its addresses; a replay runs those launches."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from sim import streams, transfers
from sim.memory import on_device
from sim.state import DeviceError, device

CAPTURE_STREAM = streams.Stream()  # torch's own, for a capture that names none


class Address:
    """What a graph keeps of a tensor: where it lay, and no claim on that memory."""

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self.storage, self.start = weakref.ref(storage), storage.data_ptr()
        self.owner = weakref.ref(tensor if tensor._base is None else tensor._base)
        self.dtype, self.view = tensor.dtype, (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())

    def tensor(self) -> Tensor:
        storage, owner = self.storage(), self.owner()
        what = f"a {self.dtype} buffer of shape {self.view[1]}"
        if owner is not None and owner.untyped_storage().data_ptr() != self.start:
            raise DeviceError(f"a graph replays over {what} that was rebound to other memory after the capture")
        if storage is None or storage.data_ptr() != self.start:
            raise DeviceError(f"a graph replays over {what} that was freed after the capture")
        return torch.ops.aten.empty([0], dtype=self.dtype, device="cpu").set_(storage, *self.view)


class Graph:
    def __init__(self, keep_graph: bool = False) -> None:
        self.reset()

    def __del__(self) -> None:
        if self.captured and device.capturing is not None:
            device.capturing.spoiled = True

    def reset(self) -> None:
        self.steps: list[tuple[Callable[..., object], Any]] = []
        self.memory: list[torch.UntypedStorage] = []  # allocated during the capture
        self.captured = self.spoiled = False

    def pool(self) -> tuple[int, int]:
        return 0, id(self)

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        device.refuse_in_capture("another capture")
        if streams.current_stream() is streams.DEFAULT:
            raise DeviceError("CUDA graphs must be captured on a non-default stream")
        device.counts["captures"] += 1
        device.captures[get_ident()] = self

    def capture_end(self) -> None:
        del device.captures[get_ident()]
        if self.spoiled:
            raise DeviceError("another graph was destroyed during the capture, perhaps by the garbage collector")
        self.captured = True

    def record(self, function: Callable[..., object], *arguments: object) -> None:
        self.steps.append((function, tree_map_only(Tensor, _freeze, arguments)))

    def replay(self) -> None:
        device.refuse_in_capture("a replay")
        if not self.captured:
            raise DeviceError("a graph was replayed without a capture")
        device.counts["replays"] += 1
        with _disable_current_modes(), torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for function, arguments in self.steps:
                function(*tree_map_only(Address, Address.tensor, arguments))


@contextmanager
def capture(
    cuda_graph: Graph, pool: object = None, stream: streams.Stream | None = None, capture_error_mode: str = "global"
) -> Iterator[None]:
    transfers.synchronize("torch.cuda.graph")
    with stream or CAPTURE_STREAM:
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()


def _freeze(tensor: Tensor) -> Tensor | Address:
    """A scalar on the host is passed by value, so every replay sees the value that it had at the capture."""
    return Address(tensor) if tensor.ndim or on_device(tensor) else tensor.clone()
