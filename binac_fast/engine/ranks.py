"""The processes of a torchrun job. With one process every call is local."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from binac_fast.errors import UserError, first_line

T = TypeVar("T")
TIMEOUT = timedelta(minutes=30)  # for a rank that is stuck; a dead one breaks its connections at once
FIRST_REDUCTION = 1 << 24  # floats, about an adapter's gradient: NCCL chooses its algorithm and channels by the size


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    # The gloo group of `gather`. Ranks meet there first, so that none enters NCCL while another is dead or sampling.
    objects: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """Return the contiguous part of the items that falls to this rank."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks. Every rank must call this."""
        values = [value] * self.size
        if self.size > 1:
            with self._communicating():
                dist.all_gather_object(values, value, group=self.objects)
        return values

    def add_up(self, tensor: Tensor) -> None:
        """Replace the tensor by its sum over all ranks."""
        if self.size > 1:
            with self._communicating():
                dist.all_reduce(tensor)

    def by_leader(self, action: Callable[[], T]) -> T:
        """Run the action on rank 0 alone, and give its result or its `UserError` to every rank."""
        outcome: Any = None
        if self.leads:
            try:
                outcome = action()
            except UserError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise UserError(
                f"rank {self.rank} lost another rank; continue with --resume ({first_line(error)})"
            ) from None


def join_world(device: str | None) -> World:
    size, local_rank = int(os.environ.get("WORLD_SIZE", "1")), int(os.environ.get("LOCAL_RANK", "0"))
    if size == 1:
        return World()
    cuda = device != "cpu" and torch.cuda.is_available()
    if cuda:
        if local_rank >= torch.cuda.device_count():
            raise UserError(f"process {local_rank} has no GPU: this machine has {torch.cuda.device_count()}")
        torch.cuda.set_device(local_rank)
    if not dist.is_initialized():  # it stays up, for a script that trains and then evaluates
        dist.init_process_group("nccl" if cuda else "gloo", timeout=TIMEOUT)
        atexit.register(dist.destroy_process_group)
    world = World(dist.get_rank(), size, dist.new_group(backend="gloo", timeout=TIMEOUT))
    if cuda:  # NCCL takes its buffers at the first reduction, and must have them before the free memory is shared out
        world.add_up(torch.zeros(FIRST_REDUCTION, device="cuda"))
        torch.cuda.synchronize()
    return world
