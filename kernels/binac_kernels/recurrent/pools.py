"""What both ops on a forest ask of their rows and their pool."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from binac_kernels.checks import check_kind, shape_of
from binac_kernels.recurrent.layout import RecurrentLayout


def check_rows(layout: RecurrentLayout, **inputs: Tensor) -> None:
    if not isinstance(layout, RecurrentLayout):
        raise ValueError(f"layout must come from recurrent_layout, not be a {type(layout).__name__}")
    check_kind("a tensor", **inputs)
    rows, device = len(layout.outputs), layout.outputs.device
    for name, x in inputs.items():
        if x.shape[:1] != (rows,) or x.device != device or not x.is_floating_point():
            found = f"{x.dtype} {shape_of(x)} on {x.device}"
            raise ValueError(f"{name} must hold the layout's {rows} rows as floats on {device}, not be {found}")
        if len(layout.targets) and x.requires_grad and torch.is_grad_enabled():
            raise ValueError("a layout with targets cannot be differentiated, since it may overwrite its own sources")


def check_pool(
    name: str, pool: Tensor | None, layout: RecurrentLayout, slot: Sequence[int], dtype: torch.dtype
) -> None:
    check_kind("a tensor or None", **{name: pool})
    if pool is None:
        if layout.slots > 1:
            raise ValueError(f"the layout has sources or targets, so it needs {name}")
    elif pool.shape[1:] != tuple(slot) or len(pool) < layout.slots or pool.dtype != dtype:
        wanted = f"{dtype} with at least {layout.slots} slots of {list(slot)}"
        raise ValueError(f"{name} must be {wanted}, not {pool.dtype} {shape_of(pool)}")


def gather(x: Tensor, rows: Tensor) -> Tensor:
    """Return `x[rows]`. Unlike in indexing, the gradients of a row's copies are added in a fixed order."""
    flat = x.flatten(1)
    if x.is_cpu and x.requires_grad and x.itemsize < 4:  # a CPU would add them in the low precision
        flat = flat.float()
    return F.embedding(rows, flat).to(x.dtype).unflatten(-1, x.shape[1:])
