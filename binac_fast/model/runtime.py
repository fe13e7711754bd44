"""Where, in what precision and on which kernels a model runs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from binac_fast.errors import UserError
from binac_kernels import cpu
from binac_kernels.backend import Backend


def choose_device(asked: str | None) -> str:
    if asked == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda was asked for, but torch finds no GPU")
    return asked or ("cuda" if torch.cuda.is_available() else "cpu")


def default_dtype(device: str, backend: Backend = "auto") -> str:
    """Return bf16 wherever the kernels multiply it directly, and fp32 elsewhere."""
    return "bfloat16" if device == "cuda" or (backend == "auto" and cpu.has_bfloat16()) else "float32"


class Attention(NamedTuple):
    """One layer's attention, as the ops are called for it."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    softcap: float | None
    window: int | None
    sinks: bool = False


def op_name(op: str, head_size: int) -> str:
    """Name an attention op for one head size. A model with several sizes may run each on another variant."""
    return f"{op} with heads of {head_size}"


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    backend: Backend = "auto"
    trains: bool = True  # False lets a back end leave out what only the backward pass needs
    # The rest is what the start-up check finds on a GPU.
    variants: Mapping[str, Backend] = field(default_factory=dict, hash=False)  # by op, in place of `backend`
    graphs: bool = True  # whether decode passes run in CUDA graphs
    cheap_rows: int = 128  # up to this many rows, a decode pass costs little more than the smallest

    @classmethod
    def on(cls, device: str | torch.device, backend: Backend = "auto", dtype: str | None = None) -> "Runtime":
        device = torch.device(device)
        return cls(device, getattr(torch, dtype or default_dtype(device.type, backend)), backend)

    def require_support(self) -> None:
        if self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) < (8, 0):
            raise UserError(
                f"{torch.cuda.get_device_name(self.device)} has no bf16: use Ampere or newer, or --device cpu"
            )
        if self.device.type == "cpu" and self.backend == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
            raise UserError("--kernels triton needs a GPU, or TRITON_INTERPRET=1 for Triton's slow interpreter")

    def variant(self, op: str, head_size: int = 0) -> Backend:
        """Return the `backend` argument for an op. `engine/self_check/variants.py` lists the ops."""
        return self.variants.get(op_name(op, head_size)) or self.variants.get(op, self.backend)
