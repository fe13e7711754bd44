"""The kernels of `qkv_rotary`. A program takes one head of a block of tokens, as the two halves that RoPE pairs."""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from binac_kernels.layer.norm_triton import inverse_rms, load_gain
from binac_kernels.layer.projection import Projection
from binac_kernels.layer.projection_triton import load_tiles, projection_arguments, store, zero_extra

BLOCK_T = 16
REGISTERS = 128  # a thread. Left to itself, the assembler spills a few values to get by with 48


def forward(
    projection: Projection, outputs: tuple[Tensor, Tensor, Tensor], pool: tuple[Tensor, ...] | None, *constants: Any
) -> None:
    k_cache, v_cache, slots = pool or (None, None, None)
    _launch(
        qkv_kernel, projection_arguments(projection), outputs, *constants,
        k_cache_ptr=k_cache, v_cache_ptr=v_cache, slots_ptr=None if slots is None else slots.contiguous(),
        pool_size=None if k_cache is None else len(k_cache),
    )  # fmt: skip


def backward(
    projection: Projection | None, grads: tuple[Tensor, Tensor, Tensor], d_values: Tensor, *constants: Any
) -> None:
    arguments = projection_arguments(projection or Projection(d_values, tuple(g.shape[1:].numel() for g in grads)))
    if projection is None:
        arguments |= {"y_ptr": None, "y_stride": None}
    _launch(qkv_backward_kernel, arguments, grads, *constants, d_values_ptr=d_values, COLUMNS=d_values.shape[1])


def _launch(
    kernel: Any, projection: dict[str, Any], qkv: tuple[Tensor, Tensor, Tensor], cos: Tensor, sin: Tensor,
    q_weight: Tensor | None, k_weight: Tensor | None, eps: float, offset: float, **arguments: Any,
) -> None:  # fmt: skip
    q, k, v = qkv
    (tokens, heads, size), kv_heads = q.shape, k.shape[1]
    if not tokens:
        return
    q_weight, k_weight = (None if weight is None else weight.contiguous() for weight in (q_weight, k_weight))
    with torch.cuda.device_of(q):
        kernel[(triton.cdiv(tokens, BLOCK_T) * (heads + 2 * kv_heads),)](
            **projection, **arguments, q_ptr=q, k_ptr=k, v_ptr=v, cos_ptr=cos.contiguous(), sin_ptr=sin.contiguous(),
            q_weight_ptr=q_weight, k_weight_ptr=k_weight, eps=float(eps), offset=float(offset),
            HEADS=heads, KV_HEADS=kv_heads, HALF=size // 2,
            BLOCK_T=BLOCK_T, BLOCK_HALF=max(16, triton.next_power_of_2(size // 2)),
            num_warps=8 if size > 128 else 4, num_stages=1, maxnreg=REGISTERS,
        )  # fmt: skip


@triton.jit
def _place(
    q_ptr, k_ptr, v_ptr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_T: tl.constexpr
):  # fmt: skip
    """This program's rows, packed head, part (q, k or v), head within the part, and rows' addresses in that part."""
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    rows = (tl.program_id(0) // ALL).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    packed = tl.program_id(0) % ALL
    part = (packed >= HEADS).to(tl.int32) + (packed >= HEADS + KV_HEADS).to(tl.int32)
    head = tl.where(part == 0, packed, packed - HEADS - (part - 1) * KV_HEADS)
    ptr = q_ptr
    if part == 1:
        ptr = k_ptr
    if part == 2:
        ptr = v_ptr
    return rows, packed, part, head, ptr + (rows * tl.where(part == 0, HEADS, KV_HEADS) + head) * (2 * HALF)


@triton.jit
def _turn(first, second, cos_ptr, sin_ptr, places, real, sign):
    cos, sin = tl.load(cos_ptr + places, mask=real, other=0.0), sign * tl.load(sin_ptr + places, mask=real, other=0.0)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _gains(q_weight_ptr, k_weight_ptr, part, dims, offset, HALF: tl.constexpr):
    first, second = (
        load_gain(q_weight_ptr, dims, dims < HALF, offset),
        load_gain(q_weight_ptr + HALF, dims, dims < HALF, offset),
    )
    if part == 1:
        first = load_gain(k_weight_ptr, dims, dims < HALF, offset)
        second = load_gain(k_weight_ptr + HALF, dims, dims < HALF, offset)
    return first, second


@triton.jit
def _load_head(
    y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, rows, real_rows, packed, dims, part,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, SLOTS: tl.constexpr, RANK: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    return load_tiles(
        y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, rows, real_rows, packed * (2 * HALF) + dims, dims < HALF,
        part, part, HALF, WIDTH, PARTS, SLOTS, RANK,
    )  # fmt: skip


@triton.jit
def _store_head(row_ptrs, dims, first, second, real, HALF: tl.constexpr):
    store(row_ptrs[:, None] + dims[None, :], first, real)
    store(row_ptrs[:, None] + HALF + dims[None, :], second, real)


@triton.jit(do_not_specialize=["tokens", "pool_size"], do_not_specialize_on_alignment=["choice_ptr", "slots_ptr"])
def qkv_kernel(
    y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, tokens,
    q_ptr, k_ptr, v_ptr, cos_ptr, sin_ptr, q_weight_ptr, k_weight_ptr, eps, offset,
    k_cache_ptr, v_cache_ptr, slots_ptr, pool_size,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, SLOTS: tl.constexpr, RANK: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    rows, packed, part, head, out_ptrs = _place(q_ptr, k_ptr, v_ptr, HEADS, KV_HEADS, HALF, BLOCK_T)
    dims = tl.arange(0, BLOCK_HALF)
    real = (rows < tokens)[:, None] & (dims < HALF)[None, :]
    first, second = _load_head(
        y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, rows, rows < tokens, packed, dims, part,
        WIDTH, PARTS, SLOTS, RANK, HALF,
    )  # fmt: skip
    if part < 2:
        if q_weight_ptr is not None:
            scale = inverse_rms(first * first + second * second, eps, 2 * HALF)
            first_gain, second_gain = _gains(q_weight_ptr, k_weight_ptr, part, dims, offset, HALF)
            first, second = first * scale * first_gain, second * scale * second_gain
        first, second = _turn(first, second, cos_ptr, sin_ptr, rows[:, None] * HALF + dims[None, :], real, 1.0)
    _store_head(out_ptrs, dims, first, second, real, HALF)
    if slots_ptr is not None:  # noqa: SIM102  (the first is decided at compile time)
        if part > 0:
            slots = tl.load(slots_ptr + rows, mask=rows < tokens, other=-1).to(tl.int64)
            inside = ((slots >= 0) & (slots < pool_size))[:, None] & real
            pool_ptr = k_cache_ptr
            if part == 2:
                pool_ptr = v_cache_ptr
            _store_head(pool_ptr + (slots * KV_HEADS + head) * (2 * HALF), dims, first, second, inside, HALF)


@triton.jit(do_not_specialize=["tokens"])
def qkv_backward_kernel(
    y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, tokens,
    q_ptr, k_ptr, v_ptr,  # their gradients
    cos_ptr, sin_ptr, q_weight_ptr, k_weight_ptr, eps, offset, d_values_ptr,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, SLOTS: tl.constexpr, RANK: tl.constexpr, COLUMNS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    rows, packed, part, _, grad_ptrs = _place(q_ptr, k_ptr, v_ptr, HEADS, KV_HEADS, HALF, BLOCK_T)
    dims = tl.arange(0, BLOCK_HALF)
    real = (rows < tokens)[:, None] & (dims < HALF)[None, :]
    first = tl.load(grad_ptrs[:, None] + dims[None, :], mask=real, other=0.0).to(tl.float32)
    second = tl.load(grad_ptrs[:, None] + HALF + dims[None, :], mask=real, other=0.0).to(tl.float32)
    if part < 2:
        first, second = _turn(first, second, cos_ptr, sin_ptr, rows[:, None] * HALF + dims[None, :], real, -1.0)
        if q_weight_ptr is not None:
            x_first, x_second = _load_head(
                y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, rows, rows < tokens, packed, dims, part,
                WIDTH, PARTS, SLOTS, RANK, HALF,
            )  # fmt: skip
            scale = inverse_rms(x_first * x_first + x_second * x_second, eps, 2 * HALF)
            first_gain, second_gain = _gains(q_weight_ptr, k_weight_ptr, part, dims, offset, HALF)
            first, second = first * first_gain, second * second_gain
            along = (tl.sum(first * x_first + second * x_second, 1) / (2 * HALF))[:, None] * scale * scale
            first, second = scale * (first - x_first * along), scale * (second - x_second * along)
    _store_head(d_values_ptr + rows * COLUMNS + packed * (2 * HALF), dims, first, second, real, HALF)
    if packed == 0:
        zero_extra(d_values_ptr, rows, rows < tokens, WIDTH, COLUMNS)
