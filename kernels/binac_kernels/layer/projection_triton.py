"""Reading a `Projection` in a Triton kernel, and writing its gradient.

Every kernel that does takes the same first arguments, from `projection_arguments`.

In decode, these kernels take as long as their chain of trips to memory. So each issues its loads together and early.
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


@triton.constexpr_function
def _depth(ranks, columns, bits):
    """How many of the slots' ranks one product takes. B's tiles must fit in shared memory, and in fp32 in registers."""
    return max(16, min(triton.next_power_of_2(ranks), 128, 16384 // columns if bits == 16 else 16))


@triton.jit
def load_tiles(
    y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, rows, real_rows, columns, real_columns, first_part, second_part,
    APART: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, SLOTS: tl.constexpr, RANK: tl.constexpr,
):  # fmt: skip
    """The finished fp32 values at `columns` and at `columns + APART`. Each tile lies in one part.

    The tiles have at least 16 rows and 16 columns, and `rows` is int64. All slots share one product, in which a row has
    zeros for the slots that it did not choose.
    """
    y_ptrs, real = y_ptr + rows[:, None] * y_stride + columns[None, :], real_rows[:, None] & real_columns[None, :]
    first, second = tl.load(y_ptrs, mask=real, other=0.0), tl.load(y_ptrs + APART, mask=real, other=0.0)
    first_term, second_term = tl.zeros(first.shape, tl.float32), tl.zeros(first.shape, tl.float32)
    if b_ptr is not None:
        DEPTH: tl.constexpr = _depth(SLOTS * RANK, columns.shape[0], b_ptr.dtype.element_ty.primitive_bitwidth)
        choice = 0 if choice_ptr is None else tl.load(choice_ptr + rows[:, None], mask=real_rows[:, None], other=-1)
        for start in range(0, SLOTS * RANK, DEPTH):
            ranks = start + tl.arange(0, DEPTH)
            slots, real_ranks = ranks // RANK, ranks < SLOTS * RANK
            low_ptrs = low_ptr + rows[:, None] * y_stride + (slots * (PARTS * RANK) + ranks % RANK)[None, :]
            b_ptrs = b_ptr + ranks[:, None] * WIDTH + columns[None, :]
            real_low, real_b = real_rows[:, None] & real_ranks[None, :], real_ranks[:, None] & real_columns[None, :]
            first_low = tl.load(low_ptrs + first_part % PARTS * RANK, mask=real_low, other=0.0)
            second_low = tl.load(low_ptrs + second_part % PARTS * RANK, mask=real_low, other=0.0)
            first_b, second_b = tl.load(b_ptrs, mask=real_b, other=0.0), tl.load(b_ptrs + APART, mask=real_b, other=0.0)
            if choice_ptr is not None:
                chosen = choice == slots[None, :]
                first_low, second_low = tl.where(chosen, first_low, 0.0), tl.where(chosen, second_low, 0.0)
            first_term, second_term = dot(first_low, first_b, first_term), dot(second_low, second_b, second_term)
    return first.to(tl.float32) + first_term, second.to(tl.float32) + second_term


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
            choice = tl.load(choice_ptr + tl.program_id(0))
            slot = tl.minimum(tl.maximum(choice, 0), SLOTS - 1)
            chosen = tl.where(choice == slot, real_rows, False)
            low_ptr += slot * RANK
            b_ptr += slot * (RANK * WIDTH)
        UNROLL: tl.constexpr = 16 if choice_ptr is not None else 4 if rows.shape[0] <= 4 else 2  # as registers allow
        for rank in tl.range(RANK, loop_unroll_factor=UNROLL):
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
