"""The kernel of `split_projection`. A program finishes one tile, which lies within one part."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from binac_kernels.layer.linear_triton import locate_tile, part_sizes
from binac_kernels.layer.projection import Projection
from binac_kernels.layer.projection_triton import load_tiles, projection_arguments, store, zero_extra

BLOCK_T, BLOCK_N, WARPS = 32, 128, 4


def launch(projection: Projection, out: Tensor) -> None:
    if not len(out):
        return
    tiles = sum(triton.cdiv(size, BLOCK_N) for size in projection.splits)
    with torch.cuda.device_of(out):
        projection_kernel[(triton.cdiv(len(out), BLOCK_T) * tiles,)](
            **projection_arguments(projection), **part_sizes(projection.splits), out_ptr=out,
            COLUMNS=out.shape[1], TILES=tiles, BLOCK_T=BLOCK_T, BLOCK_N=BLOCK_N, num_warps=WARPS, num_stages=1,
        )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["choice_ptr"])
def projection_kernel(
    y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, tokens, out_ptr,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, SLOTS: tl.constexpr, RANK: tl.constexpr,
    FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, FOURTH: tl.constexpr,
    COLUMNS: tl.constexpr, TILES: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    rows, tile = (tl.program_id(0) // TILES).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T), tl.program_id(0) % TILES
    part, columns, end = locate_tile(tile, FIRST, SECOND, THIRD, FOURTH, BLOCK_N)
    finished, _ = load_tiles(  # the compiler drops the second tile
        y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, rows, rows < tokens, columns, columns < end, part, part,
        0, WIDTH, PARTS, SLOTS, RANK,
    )  # fmt: skip
    real = (rows < tokens)[:, None] & (columns < end)[None, :]
    store(out_ptr + rows[:, None] * COLUMNS + columns[None, :], finished, real)
    if tile == 0:
        zero_extra(out_ptr, rows, rows < tokens, WIDTH, COLUMNS)
