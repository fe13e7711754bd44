"""Casts that an op makes only under autocast."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from binac_kernels.checks import FLOATS


def autocasts(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def autocast(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor` in `dtype`, by default autocast's own. As in torch, fp64 and integers stay as they are."""
    if not autocasts(tensor):
        return tensor
    return tensor.to(dtype or torch.get_autocast_dtype(tensor.device.type))


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(tensor.device.type, enabled=False) if autocasts(tensor) else nullcontext()
