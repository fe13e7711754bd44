"""Copies between host and device. One that does not block stays in flight until the host waits for it."""

from collections import deque
from dataclasses import dataclass
from itertools import count
from threading import Lock

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from sim.memory import Place, on_device, place_of, poison
from sim.state import DeviceError, device

clock = count()  # orders copies and events


@dataclass(frozen=True)
class Transfer:
    time: int
    pinned: Tensor
    values: Tensor  # what the source held when the copy was queued
    to_host: bool

    def finish(self) -> None:
        if self.to_host:
            self.pinned.data.copy_(self.values)
        elif not torch.equal(_bytes(self.pinned), _bytes(self.values)):
            raise DeviceError("pinned memory was overwritten before its non-blocking copy to the device was waited for")


in_flight: deque[Transfer] = deque()
_finishing = Lock()


def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    device.refuse_in_capture("a copy between host and device")
    to_host = on_device(source)
    host = target if to_host else source
    if non_blocking and place_of(host) is Place.PINNED:
        device.counts["non-blocking copies"] += 1
        in_flight.append(Transfer(next(clock), host, source.clone(), to_host))
        return poison(target) if to_host else target.copy_(source)
    if not non_blocking:
        device.refuse_to_wait("a blocking copy")
    device.counts["blocking copies"] += 1
    if to_host or not non_blocking:  # CUDA stages pageable memory for the device without waiting for earlier work
        finish()
    return target.copy_(source)


def synchronize(what: str, until: int | None = None) -> None:
    device.refuse_to_wait(f"a sync with the host ({what})")
    device.counts["syncs"] += 1
    finish(until)


def finish(until: int | None = None) -> None:
    """Complete the copies that were queued before a time on `clock`, or all of them."""
    with _finishing, _disable_current_modes():
        while in_flight and (until is None or in_flight[0].time < until):
            in_flight.popleft().finish()


def require_arrived(tensor: Tensor) -> None:
    if any(transfer.to_host and _overlap(tensor, transfer.pinned) for transfer in in_flight.copy()):
        raise DeviceError("pinned memory was used before its non-blocking copy from the device was waited for")


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether they are known to share bytes. Strided views may interleave, and only the poison shows those."""
    dense = a.is_contiguous() and b.is_contiguous()
    return dense and max(a.data_ptr(), b.data_ptr()) < min(a.data_ptr() + a.nbytes, b.data_ptr() + b.nbytes)
