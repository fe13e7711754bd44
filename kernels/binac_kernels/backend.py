"""Which implementation an op runs."""

from typing import Literal

import torch

Backend = Literal["auto", "triton", "torch"]
"""`auto`: Triton for CUDA tensors, the fastest CPU path otherwise. `torch`: plain torch ops on any device.
`triton`: Triton whatever the device, which for CPU tensors needs `TRITON_INTERPRET=1`."""

# The tags of an op that reads CPU tensors whatever the device: a CUDA graph would replay what it read the first time.
ON_THE_HOST = (torch.Tag.cudagraph_unsafe,)


def check_backend(backend: str) -> None:
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be auto, triton or torch, not {backend!r}")


def uses_triton(backend: str, tensor: torch.Tensor) -> bool:
    return backend == "triton" or (backend == "auto" and tensor.is_cuda)


def uses_native(backend: str, tensor: torch.Tensor) -> bool:
    return backend == "auto" and tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)
