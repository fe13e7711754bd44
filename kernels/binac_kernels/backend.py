"""Which implementation an op runs."""

import torch

Backend = str
"""`auto`: Triton for CUDA tensors, the fastest CPU path otherwise. `torch`: plain torch ops on any device.
`triton`: Triton whatever the device, which for CPU tensors needs `TRITON_INTERPRET=1`. `cautious`: the same without
software pipelining. `triton:forward=1,dq=2`: Triton, with those of each kernel's `tiles.candidates`."""

# The tags of an op that reads CPU tensors whatever the device: a CUDA graph would replay what it read the first time.
ON_THE_HOST = (torch.Tag.cudagraph_unsafe,)


def check_backend(backend: str) -> None:
    if backend not in ("auto", "torch") and not (isinstance(backend, str) and _names_triton(backend)):
        raise ValueError(f"backend must be auto, triton, cautious or torch, not {backend!r}")


def uses_triton(backend: str, tensor: torch.Tensor) -> bool:
    return _names_triton(backend) or (backend == "auto" and tensor.is_cuda)


def uses_native(backend: str, tensor: torch.Tensor) -> bool:
    return backend == "auto" and tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)


def _names_triton(backend: str) -> bool:
    return backend in ("triton", "cautious") or backend.startswith("triton:")
