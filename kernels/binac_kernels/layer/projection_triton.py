"""Reading a `Projection` in a Triton kernel, and writing its gradient.

Every kernel that does takes the same first arguments, from `projection_arguments`.
"""

# mypy: allow-untyped-defs

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from binac_kernels.attention.blocks_triton import dot
from binac_kernels.layer.projection import Projection


def dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def projection_arguments(projection: Projection) -> dict[str, Any]:
    values, splits, b, start, choice = projection
    values, width = dense_rows(values), sum(splits)
    slots, rank = (0, 0) if b is None else b.shape[:2]
    return {
        "y_ptr": values[:, :width],
        "low_ptr": None if b is None else values.narrow(1, start, slots * len(splits) * rank),
        "b_ptr": b,
        "choice_ptr": None if choice is None else choice.contiguous(),
        "y_stride": values.stride(0),
        "tokens": len(values),
        "WIDTH": width,
        "PARTS": len(splits),
        "SLOTS": slots,
        "RANK": rank,
    }


@triton.jit
def load_tile(
    y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, rows, real_rows, columns, real_columns, part,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, SLOTS: tl.constexpr, RANK: tl.constexpr,
):  # fmt: skip
    """Finished fp32 values of at least 16 rows and 16 columns, all in one part. `rows` is int64."""
    real = real_rows[:, None] & real_columns[None, :]
    y = tl.load(y_ptr + rows[:, None] * y_stride + columns[None, :], mask=real, other=0.0).to(tl.float32)
    for slot in range(SLOTS):
        if b_ptr is not None:
            chosen = real_rows
            if choice_ptr is not None:
                chosen = tl.load(choice_ptr + rows, mask=real_rows, other=-1) == slot
            low_ptrs = low_ptr + rows[:, None] * y_stride + (slot * PARTS + part % PARTS) * RANK
            b_ptrs = b_ptr + slot * RANK * WIDTH + columns[None, :]
            for first in range(0, RANK, 16):
                ranks = first + tl.arange(0, 16)
                low = tl.load(low_ptrs + ranks[None, :], mask=chosen[:, None] & (ranks < RANK)[None, :], other=0.0)
                b_mask = (ranks < RANK)[:, None] & real_columns[None, :]
                y = dot(low, tl.load(b_ptrs + ranks[:, None] * WIDTH, mask=b_mask, other=0.0), y)
    return y


@triton.jit
def load_whole_rows(
    y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, rows, real_rows, columns,
    WIDTH: tl.constexpr, SLOTS: tl.constexpr, RANK: tl.constexpr,
):  # fmt: skip
    """Finished fp32 rows of a projection of one part: too few for a tensor core, and with `choice` just one."""
    real_columns = (columns < WIDTH)[None, :]
    y_ptrs = y_ptr + rows[:, None] * y_stride + columns[None, :]
    y = tl.load(y_ptrs, mask=real_rows[:, None] & real_columns, other=0.0).to(tl.float32)
    if b_ptr is not None:
        chosen = real_rows
        if choice_ptr is not None:
            slot = tl.minimum(tl.maximum(tl.load(choice_ptr + tl.program_id(0)), 0), SLOTS - 1)
            chosen = tl.load(choice_ptr + rows) == slot
            low_ptr += slot * RANK
            b_ptr += slot * (RANK * WIDTH)
        for rank in tl.range(RANK, loop_unroll_factor=16 if rows.shape[0] == 1 else 4):
            low = tl.load(low_ptr + rows * y_stride + rank, mask=chosen, other=0.0).to(tl.float32)
            b = tl.load(b_ptr + rank * WIDTH + columns[None, :], mask=real_columns, other=0.0).to(tl.float32)
            y += low[:, None] * b
    return y


@triton.jit
def store(pointers, values, mask):
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def zero_extra(grad_ptr, rows, real_rows, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """The columns past WIDTH of a contiguous gradient [T, COLUMNS]. `LoraLinear`'s backward pass fills its slot's."""
    for first in range(WIDTH, COLUMNS, 16):
        columns = (first + tl.arange(0, 16))[None, :]
        mask = real_rows[:, None] & (columns < COLUMNS)
        store(grad_ptr + rows[:, None] * COLUMNS + columns, tl.zeros(mask.shape, tl.float32), mask)
