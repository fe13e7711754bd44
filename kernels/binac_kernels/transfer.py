"""Copies to a device that the host does not wait for."""

import torch
from torch import Tensor


def fill(buffer: Tensor, host: Tensor) -> Tensor:
    """A copy from pageable memory waits for all queued work, and one from pinned memory does not."""
    return buffer.copy_(host.pin_memory() if buffer.is_cuda else host, non_blocking=True)


def upload(host: Tensor, device: torch.device) -> Tensor:
    return host if device.type == "cpu" else fill(torch.empty(host.shape, dtype=host.dtype, device=device), host)
