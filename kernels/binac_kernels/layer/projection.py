"""The output of a `LoraLinear`, to which the op that reads it adds the low-rank term."""

from typing import NamedTuple

import torch
from torch import Tensor

from binac_kernels.autocast import without_autocast
from binac_kernels.checks import FLOATS, check_kind, shape_of, shown


class Projection(NamedTuple):
    """x·Wᵀ and x·Aᵀ, not yet combined. The gradient of `values[:, :N]` stands for that of the finished sum."""

    values: Tensor  # [T, N + extra]: the frozen product, and then `rank` columns for each slot and part
    splits: tuple[int, ...]  # the parts' sizes, which sum to N
    b: Tensor | None = None  # [slots, rank, N], scaled
    start: int = 0  # the column of `values` where the first slot of `b` begins
    choice: Tensor | None = None  # int32 [T]: each row's slot of `b`, negative for none. Otherwise all rows use slot 0

    def tensor(self) -> Tensor:
        """The finished [T, N], by torch ops."""
        out = self.values[:, : sum(self.splits)]
        if self.b is None:
            return out
        slots, rank, _ = self.b.shape
        low = self.values.detach().narrow(1, self.start, slots * len(self.splits) * rank)
        low = low.unflatten(1, (slots, -1, rank))
        if self.choice is not None:
            chosen = self.choice[:, None] == torch.arange(slots, device=low.device)
            low = low.where(chosen[:, :, None, None], 0)
        parts = zip(out.split(self.splits, 1), low.unbind(2), self.b.split(self.splits, 2), strict=True)
        with without_autocast(out):
            finished = [torch.addmm(y, x.flatten(1), b.flatten(0, 1)) for y, x, b in parts]
        return torch.cat(finished, 1) if len(finished) > 1 else finished[0]

    def arguments(self) -> tuple[Tensor, list[int], Tensor | None, int, Tensor | None]:
        """The fields, as a custom op takes them."""
        return self.values, list(self.splits), self.b, self.start, self.choice


def as_projection(name: str, given: Tensor | Projection) -> Projection:
    if isinstance(given, Projection):
        return given
    check_kind("a tensor", **{name: given})
    check_rows(name, given)
    return Projection(given, (given.shape[1],))


def check_rows(name: str, x: Tensor) -> None:
    if x.ndim != 2 or x.shape[1] == 0 or x.dtype not in FLOATS:
        raise ValueError(f"{name} must be fp32, bf16 or fp16 [T, features], not {x.dtype} {shape_of(x)}")


def check_parts(name: str, projection: Projection, *sizes: int) -> None:
    """One LoRA may cover all the parts, or each part may have its own."""
    if projection.splits != sizes and projection.splits != (sum(sizes),):
        raise ValueError(f"{name} must have parts of sizes {shown(sizes)}, not {shown(projection.splits)}")


def check_norm_weight(name: str, weight: Tensor, size: int, device: torch.device) -> None:
    check_kind("a tensor", **{name: weight})
    if weight.shape != (size,) or weight.dtype not in FLOATS or weight.device != device:
        raise ValueError(
            f"{name} must be fp32, bf16 or fp16 [{size}] on {device}, "
            f"not {weight.dtype} {shape_of(weight)} on {weight.device}"
        )
    if weight.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} gets no gradient: freeze it")
