"""Decode attention in Triton.

A block of adjacent rows lists each of its distinct keys once, under the first row that has it. The list is cut evenly
into splits, a program scores one split against all of the block's queries, and a second kernel merges the splits.
"""

# mypy: allow-untyped-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from binac_kernels.attention.blocks_triton import (
    NO_SCORE,
    common_arguments,
    load_rows,
    locate,
    score,
    softmax_step,
    store_rows,
    strided,
)
from binac_kernels.attention.sinks import drained
from binac_kernels.attention.tiles import chip, tile_for

MAX_SPLITS = tl.constexpr(128)
MERGE_SPLITS, MERGE_DIMS = tl.constexpr(32), tl.constexpr(64)  # the tile that a merging program adds at a time


def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    plan: Tensor,
    scale: float,
    softcap: float | None,
    window: int | None,
    backend: str = "triton",
    sinks: Tensor | None = None,
) -> Tensor:
    common = common_arguments(q, k_cache, scale, softcap, window)
    blocks, block_rows, _ = plan.shape
    tile, queries = tile_for("decode", backend, q, q.shape[2]), block_rows * common["GROUP"]
    tile = tile._replace(held=min(tile.held, max(16, triton.next_power_of_2(queries))))
    passes = triton.cdiv(queries, tile.held)
    programs = blocks * passes * common["KV_HEADS"]
    splits = min(MAX_SPLITS.value, max(1, 2 * chip(q.device).multiprocessors // programs))
    out = q.new_empty(q.shape)
    partial = q.new_empty(*q.shape[:2], splits, q.shape[2], dtype=torch.float32)
    lse = q.new_empty(*q.shape[:2], splits, dtype=torch.float32)
    with torch.cuda.device_of(q):
        split_kernel[(programs, splits)](
            **strided("q", q),
            **strided("k", k_cache),
            **strided("v", v_cache),
            partial_ptr=partial,
            lse_ptr=lse,
            table_ptr=table,
            table_row_stride=table.stride(0),
            table_column_stride=table.stride(1),
            lengths_ptr=lengths.contiguous(),
            plan_ptr=plan.contiguous(),
            batch=len(q),
            ROWS=block_rows,
            BLOCK_R=triton.next_power_of_2(block_rows),
            **common,
            **tile.arguments("BLOCK_M", "BLOCK_N"),
        )
        grid = q.shape[0] * q.shape[1], triton.cdiv(q.shape[2], MERGE_DIMS.value)
        merge_kernel[grid](partial, lse, out, splits, common["SIZE"])
    return out if sinks is None else drained(out, (lse * math.log(2)).logsumexp(2), sinks)


@triton.jit
def _key_ranges(plan_ptr, lengths_ptr, present, window, ROWS: tl.constexpr, BLOCK_R: tl.constexpr):
    """The first position that each row of a block reads, and how many."""
    rows = tl.arange(0, BLOCK_R)
    real = rows < present
    lengths = tl.load(lengths_ptr + rows, mask=real, other=0)
    starts = tl.load(plan_ptr + rows * (ROWS + 1), mask=real, other=0)
    if window is not None:
        # Skip what lies behind the window of every row that uses these keys.
        owners, users = rows[:, None], rows[None, :]
        stops = tl.load(plan_ptr + owners * ROWS + users, mask=real[:, None] & real[None, :], other=0)
        stops = tl.where(owners == users, lengths[None, :], stops)
        needed = tl.maximum(starts[:, None], lengths[None, :] - window)
        starts = tl.min(tl.where(needed < stops, needed, lengths[:, None]), 1)
    return starts, tl.maximum(lengths - starts, 0)


@triton.jit(do_not_specialize=["window", "batch", "table_row_stride"])
def split_kernel(
    q_ptr, q_row_stride, q_head_stride,
    k_ptr, k_row_stride, k_head_stride,
    v_ptr, v_row_stride, v_head_stride,
    partial_ptr, lse_ptr,  # [B, Hq, splits, D] and [B, Hq, splits]
    table_ptr, table_row_stride, table_column_stride, lengths_ptr, plan_ptr, batch,
    unit, squash, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    PASSES: tl.constexpr = (ROWS * GROUP + BLOCK_M - 1) // BLOCK_M
    head, block = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS // PASSES
    split, splits = tl.program_id(1), tl.num_programs(1)
    base = block.to(tl.int64) * ROWS
    present = tl.minimum(batch - block * ROWS, ROWS)
    plan_ptr += base * ROWS

    packed = tl.program_id(0) // KV_HEADS % PASSES * BLOCK_M + tl.arange(0, BLOCK_M)
    real = packed < present * GROUP
    rows, q_heads = tl.minimum(packed // GROUP, present - 1), head * GROUP + packed % GROUP
    q = load_rows(locate(q_ptr, base + rows, q_row_stride, q_heads, q_head_stride), SIZE, BLOCK_D)
    lengths = tl.load(lengths_ptr + base + rows)

    # The part of each row's keys that falls in this split.
    starts, counts = _key_ranges(plan_ptr, lengths_ptr + base, present, window, ROWS, BLOCK_R)
    owners = tl.arange(0, BLOCK_R)
    skipped = tl.sum(tl.where(owners[None, :] < owners[:, None], counts[None, :], 0), 1)
    share = tl.cdiv(tl.cdiv(tl.sum(counts), splits), BLOCK_N) * BLOCK_N
    lows, highs = tl.maximum(split * share - skipped, 0), tl.minimum((split + 1) * share - skipped, counts)
    first_owner, last_owner = tl.min(tl.where(lows < highs, owners, ROWS)), tl.max(tl.where(lows < highs, owners, -1))

    peak, mass = tl.full((BLOCK_M,), NO_SCORE, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for owner in range(first_owner, last_owner + 1):
        low = tl.sum(tl.where(owners == owner, starts + lows, 0))
        high = tl.sum(tl.where(owners == owner, starts + highs, 0))
        stops = tl.minimum(tl.where(rows == owner, lengths, tl.load(plan_ptr + owner * ROWS + rows)), high)
        slots_ptr = table_ptr + (base + owner) * table_row_stride
        for start in range(low, high, BLOCK_N):
            positions = start + tl.arange(0, BLOCK_N)
            slots = tl.load(slots_ptr + tl.minimum(positions, high - 1).to(tl.int64) * table_column_stride)
            k = load_rows(locate(k_ptr, slots, k_row_stride, head, k_head_stride), SIZE, BLOCK_D)
            v = load_rows(locate(v_ptr, slots, v_row_stride, head, v_head_stride), SIZE, BLOCK_D)
            seen = positions[None, :] < stops[:, None]
            if window is not None:
                seen &= positions[None, :] >= (lengths - window)[:, None]
            scores = tl.where(seen, score(q, k, squash), float("-inf"))
            peak, mass, total = softmax_step(scores, unit, v, peak, mass, total)

    # Most splits hold one row's own keys: the other rows write no partial result.
    touched = mass != 0
    mass = tl.where(touched, mass, 1.0)
    index = ((base + rows) * (KV_HEADS * GROUP) + q_heads) * splits + split
    tl.store(lse_ptr + index, peak + tl.log2(mass), mask=real)
    store_rows(partial_ptr, index, total * (1 / mass)[:, None], real & touched, SIZE)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(partial_ptr, lse_ptr, out_ptr, splits, SIZE: tl.constexpr):
    query, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * MERGE_DIMS + tl.arange(0, MERGE_DIMS)
    every = tl.arange(0, MAX_SPLITS)
    all_lse = tl.load(lse_ptr + query * splits + every, mask=every < splits, other=NO_SCORE)
    peak = tl.max(all_lse)
    total = tl.zeros((MERGE_SPLITS, MERGE_DIMS), tl.float32)
    for first in range(0, splits, MERGE_SPLITS):
        some = first + tl.arange(0, MERGE_SPLITS)
        index = query * splits + some
        lse = tl.load(lse_ptr + index, mask=some < splits, other=NO_SCORE)
        written = (lse != NO_SCORE)[:, None] & (dims < SIZE)[None, :]
        partial = tl.load(partial_ptr + index[:, None] * SIZE + dims[None, :], mask=written, other=0.0)
        total += partial * tl.exp2(lse - peak)[:, None]
    out = tl.sum(total, 0) / tl.sum(tl.exp2(all_lse - peak))
    tl.store(out_ptr + query * SIZE + dims, out.to(out_ptr.dtype.element_ty), mask=dims < SIZE)
