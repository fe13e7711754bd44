"""The kernels of a recurrent layer's decode step. Each reads a row's state once, and writes it back in place.

A row whose slot is 0, or lies outside the pool, starts from zeros and stores nothing.
"""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from binac_kernels.attention.blocks_triton import strided
from binac_kernels.layer.projection_triton import dense_rows, store

BLOCK_C = 512  # channels of the convolution that a program takes
STATE_ELEMENTS = 4096  # of a head's state that a program takes, which is 32 registers a thread


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, slots: Tensor, silu: bool) -> Tensor:
    x, out, (channels, taps) = dense_rows(x), x.new_empty(x.shape), weight.shape
    with torch.cuda.device_of(x):
        conv_step_kernel[(len(x), triton.cdiv(channels, BLOCK_C))](
            x, x.stride(0), weight.contiguous(), None if bias is None else bias.contiguous(),
            tails, slots.contiguous(), len(tails), out,
            CHANNELS=channels, TAPS=taps, SILU=silu, BLOCK_C=BLOCK_C, BLOCK_TAPS=triton.next_power_of_2(taps),
            num_warps=4, num_stages=1,
        )  # fmt: skip
    return out


def apply_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, slots: Tensor,
    rate: Tensor | None, bias: Tensor | None,
) -> Tensor:  # fmt: skip
    out, (heads, key_size, value_size) = v.new_empty(v.shape), states.shape[1:]
    g, beta, block_k = dense_rows(g), dense_rows(beta), triton.next_power_of_2(key_size)
    block_v = min(triton.next_power_of_2(value_size), max(STATE_ELEMENTS // block_k, 8))
    rate, bias = (None if constant is None else constant.contiguous() for constant in (rate, bias))
    with torch.cuda.device_of(v):
        delta_step_kernel[(len(v), heads, triton.cdiv(value_size, block_v))](
            **strided("q", q), **strided("k", k), **strided("v", v),
            g_ptr=g, g_stride=g.stride(0), beta_ptr=beta, beta_stride=beta.stride(0), rate_ptr=rate, bias_ptr=bias,
            states_ptr=states, slots_ptr=slots.contiguous(), pool_size=len(states), out_ptr=out,
            HEADS=heads, GROUP=heads // q.shape[1], KEY_SIZE=key_size, VALUE_SIZE=value_size, SCALE=key_size**-0.5,
            BLOCK_K=block_k, BLOCK_V=block_v, num_warps=4, num_stages=1,
        )  # fmt: skip
    return out


@triton.jit
def _slot(slots_ptr, row, pool_size):
    """Return the row's slot, and whether the pool holds a state for it, each [1, 1]."""
    slot = tl.load(slots_ptr + row).to(tl.int64) + tl.zeros((1, 1), tl.int64)
    return slot, (slot > 0) & (slot < pool_size)


@triton.jit(do_not_specialize=["pool_size"], do_not_specialize_on_alignment=["slots_ptr"])
def conv_step_kernel(
    x_ptr, x_stride, weight_ptr, bias_ptr, tails_ptr, slots_ptr, pool_size, out_ptr,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_TAPS: tl.constexpr,
):  # fmt: skip
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    taps, real = tl.arange(0, BLOCK_TAPS)[:, None], channels < CHANNELS
    slot, held = _slot(slots_ptr, row, pool_size)
    x = tl.load(x_ptr + row * x_stride + channels, mask=real, other=0.0)
    weight = tl.load(weight_ptr + channels[None, :] * TAPS + taps, mask=(taps < TAPS) & real[None, :], other=0.0)
    tail_ptrs, kept = tails_ptr + (slot * (TAPS - 1) + taps) * CHANNELS + channels[None, :], held & real[None, :]
    window = tl.where(taps == TAPS - 1, x[None, :], tl.load(tail_ptrs, mask=kept & (taps < TAPS - 1), other=0.0))
    y = tl.sum(window.to(tl.float32) * weight.to(tl.float32), 0)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + channels, mask=real, other=0.0).to(tl.float32)
    store(out_ptr + row * CHANNELS + channels, y * tl.sigmoid(y) if SILU else y, real)
    tl.debug_barrier()  # a thread overwrites inputs that other threads read
    store(tail_ptrs - CHANNELS, window, kept & (taps > 0) & (taps < TAPS))


@triton.jit
def _load_unit(head_ptr, dims, SIZE: tl.constexpr):
    x = tl.load(head_ptr + dims, mask=dims < SIZE, other=0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)


@triton.jit(
    do_not_specialize=["pool_size", "g_stride", "beta_stride"],
    do_not_specialize_on_alignment=["slots_ptr", "g_ptr", "beta_ptr"],
)
def delta_step_kernel(
    q_ptr, q_row_stride, q_head_stride, k_ptr, k_row_stride, k_head_stride, v_ptr, v_row_stride, v_head_stride,
    g_ptr, g_stride, beta_ptr, beta_stride, rate_ptr, bias_ptr, states_ptr, slots_ptr, pool_size, out_ptr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, SCALE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """A program takes some columns of one head's state, on which its other columns have no effect."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims, columns = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    slot, held = _slot(slots_ptr, row, pool_size)
    state_ptrs = states_ptr + ((slot * HEADS + head) * KEY_SIZE + dims[:, None]) * VALUE_SIZE + columns[None, :]
    kept = held & (dims < KEY_SIZE)[:, None] & (columns < VALUE_SIZE)[None, :]
    state = tl.load(state_ptrs, mask=kept, other=0.0)
    v = tl.load(v_ptr + row * v_row_stride + head * v_head_stride + columns, mask=columns < VALUE_SIZE, other=0.0)
    g = tl.load(g_ptr + row * g_stride + head).to(tl.float32)
    beta = tl.load(beta_ptr + row * beta_stride + head).to(tl.float32)
    if rate_ptr is not None:
        g += tl.load(bias_ptr + head).to(tl.float32)
        g = tl.load(rate_ptr + head).to(tl.float32) * tl.where(g > 20, g, tl.log(1 + tl.exp(g)))
        beta = tl.sigmoid(beta)
    q = _load_unit(q_ptr + row * q_row_stride + head // GROUP * q_head_stride, dims, KEY_SIZE)[:, None]
    k = _load_unit(k_ptr + row * k_row_stride + head // GROUP * k_head_stride, dims, KEY_SIZE)[:, None]

    state *= tl.exp(g)
    state += k * (beta * (v.to(tl.float32) - tl.sum(state * k, 0)))[None, :]
    tl.store(state_ptrs, state, mask=kept)
    store(out_ptr + (row * HEADS + head) * VALUE_SIZE + columns, SCALE * tl.sum(state * q, 0), columns < VALUE_SIZE)
