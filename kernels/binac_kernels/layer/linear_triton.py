"""The two products of LoRA's backward pass that read the wide gradient, from one read of it.

grad·Bᵀ sums over columns and gradᵀ·low over tokens. A program writes a partial sum of each, and a second kernel adds
them in a fixed order, so the result repeats bit for bit.
"""

# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from binac_kernels.attention.blocks_triton import dot
from binac_kernels.attention.tiles import chip, tile_for
from binac_kernels.layer.projection_triton import store

SUM_ROWS = tl.constexpr(32)
LEAST_STEPS = 4  # of a program: more than any tile has stages, so a narrow projection fills its pipeline too


def low_rank_backward(
    grad: Tensor, low: Tensor, b: Tensor, splits: list[int], scale: float, d_low: Tensor, grad_b: Tensor, backend: str
) -> None:
    """Write grad·bᵀ to `d_low` [T, parts·rank], and add scale·gradᵀ·low to `grad_b` [N, rank], part by part."""
    (tokens, width), rank, multiprocessors = grad.shape, len(b), chip(grad.device).multiprocessors
    block_n, block_t, warps, stages, _ = tile_for("products", backend, grad)
    tiles = sum(triton.cdiv(size, block_n) for size in splits)
    # Enough chunks of tokens for four programs on each multiprocessor.
    steps = triton.cdiv(triton.cdiv(tokens, block_t), triton.cdiv(4 * multiprocessors, tiles))
    chunk = block_t * max(steps, LEAST_STEPS)
    chunks = triton.cdiv(tokens, chunk)
    low_sums = grad.new_empty(tiles, tokens, rank, dtype=torch.float32)
    b_sums = grad.new_empty(chunks, width, rank, dtype=torch.float32)
    shape = part_sizes(splits)
    shape |= {"PARTS": len(splits), "RANK": rank, "BLOCK_N": block_n, "BLOCK_R": max(16, triton.next_power_of_2(rank))}
    warps *= 1 if rank <= 16 else 2
    with torch.cuda.device_of(grad):
        products_kernel[(tiles, chunks)](
            grad, grad.stride(0), low, b, low_sums, b_sums, tokens, chunk, **shape,
            BLOCK_T=block_t, num_warps=warps, num_stages=stages,
        )  # fmt: skip
        programs = triton.cdiv(width, SUM_ROWS.value) + triton.cdiv(tokens, SUM_ROWS.value) * len(splits)
        sums_kernel[(programs,)](
            low_sums, b_sums, d_low, d_low.stride(0), grad_b, float(scale), tokens, chunks, **shape, num_warps=warps
        )


def part_sizes(splits: Sequence[int]) -> dict[str, int]:
    return dict(zip(("FIRST", "SECOND", "THIRD", "FOURTH"), (*splits, 0, 0, 0), strict=False))


@triton.jit
def _sum_before(part, first, second, third):
    return (part > 0).to(tl.int32) * first + (part > 1).to(tl.int32) * second + (part > 2).to(tl.int32) * third


@triton.jit
def _part(
    part, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, FOURTH: tl.constexpr, BLOCK_N: tl.constexpr
):  # fmt: skip
    """A part's first column, one past its last, and its first tile."""
    start, end = _sum_before(part, FIRST, SECOND, THIRD), FIRST + _sum_before(part, SECOND, THIRD, FOURTH)
    return start, end, _sum_before(part, tl.cdiv(FIRST, BLOCK_N), tl.cdiv(SECOND, BLOCK_N), tl.cdiv(THIRD, BLOCK_N))


@triton.jit
def locate_tile(
    tile, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, FOURTH: tl.constexpr, BLOCK_N: tl.constexpr
):  # fmt: skip
    """Return a tile's part, its columns, and the column at which that part ends. Each part begins a new tile."""
    later = tile - tl.cdiv(FIRST, BLOCK_N)
    part = (later >= 0).to(tl.int32) + (later >= tl.cdiv(SECOND, BLOCK_N)).to(tl.int32)
    if FOURTH:
        part += (later >= tl.cdiv(SECOND, BLOCK_N) + tl.cdiv(THIRD, BLOCK_N)).to(tl.int32)
    start, end, first_tile = _part(part, FIRST, SECOND, THIRD, FOURTH, BLOCK_N)
    return part, start + (tile - first_tile) * BLOCK_N + tl.arange(0, BLOCK_N), end


@triton.jit(do_not_specialize=["tokens", "chunk"])
def products_kernel(
    grad_ptr, grad_stride, low_ptr, b_ptr, low_sums_ptr, b_sums_ptr, tokens, chunk,
    FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, FOURTH: tl.constexpr,
    PARTS: tl.constexpr, RANK: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = FIRST + SECOND + THIRD + FOURTH
    tile, first_row = tl.program_id(0), tl.program_id(1) * chunk
    part, columns, end = locate_tile(tile, FIRST, SECOND, THIRD, FOURTH, BLOCK_N)
    ranks = tl.arange(0, BLOCK_R)[None, :]
    b_mask = (columns < end)[:, None] & (ranks < RANK)
    b = tl.load(b_ptr + ranks * WIDTH + columns[:, None], mask=b_mask, other=0.0)

    total = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    for row in range(first_row, tl.minimum(first_row + chunk, tokens), BLOCK_T):
        rows = (row + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
        grad_mask, low_mask = (rows < tokens) & (columns < end)[None, :], (rows < tokens) & (ranks < RANK)
        grad = tl.load(grad_ptr + rows * grad_stride + columns[None, :], mask=grad_mask, other=0.0)
        low = tl.load(low_ptr + (rows * PARTS + part) * RANK + ranks, mask=low_mask, other=0.0)
        # In the other order the running sum's product stays in flight across steps, and ptxas serialises every wgmma.
        total = dot(tl.trans(grad), low, total)
        tl.store(low_sums_ptr + (tile.to(tl.int64) * tokens + rows) * RANK + ranks, dot(grad, b), mask=low_mask)
    tl.store(b_sums_ptr + (tl.program_id(1).to(tl.int64) * WIDTH + columns[:, None]) * RANK + ranks, total, mask=b_mask)


@triton.jit
def _sum(pointers, stride, count, mask):
    total = tl.zeros(mask.shape, tl.float32)
    for _ in tl.range(count, loop_unroll_factor=8):
        total += tl.load(pointers, mask=mask, other=0.0)
        pointers += stride
    return total


@triton.jit(do_not_specialize=["tokens", "chunks"])
def sums_kernel(
    low_sums_ptr, b_sums_ptr, d_low_ptr, d_low_stride, grad_b_ptr, scale, tokens, chunks,
    FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, FOURTH: tl.constexpr,
    PARTS: tl.constexpr, RANK: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    """The first programs take rows of `grad_b`, and the others rows of one part of `d_low`."""
    WIDTH: tl.constexpr = FIRST + SECOND + THIRD + FOURTH
    ranks, later = tl.arange(0, BLOCK_R)[None, :], tl.program_id(0) - tl.cdiv(WIDTH, SUM_ROWS)
    if later < 0:
        places = (tl.program_id(0) * SUM_ROWS + tl.arange(0, SUM_ROWS))[:, None] * RANK + ranks
        real = (places < WIDTH * RANK) & (ranks < RANK)
        total = scale * _sum(b_sums_ptr + places, WIDTH * RANK, chunks, real)
        tl.store(grad_b_ptr + places, tl.load(grad_b_ptr + places, mask=real) + total, mask=real)
    else:
        part, rows = later % PARTS, ((later // PARTS).to(tl.int64) * SUM_ROWS + tl.arange(0, SUM_ROWS))[:, None]
        start, end, first_tile = _part(part, FIRST, SECOND, THIRD, FOURTH, BLOCK_N)
        real, stride = (rows < tokens) & (ranks < RANK), tokens.to(tl.int64) * RANK
        total = _sum(
            low_sums_ptr + first_tile * stride + rows * RANK + ranks, stride, tl.cdiv(end - start, BLOCK_N), real
        )
        store(d_low_ptr + rows * d_low_stride + part * RANK + ranks, total, real)
