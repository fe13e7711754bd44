"""Small Triton kernels and custom ops, for the simulated device's own tests."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def copy_kernel(source, target, count, shift, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    tl.store(target + lanes, tl.load(source + shift + lanes, lanes < count), lanes < count)


@triton.jit
def count_kernel(bins, choices, BLOCK: tl.constexpr):
    tl.atomic_add(bins + tl.load(choices + tl.arange(0, BLOCK)), 1.0)


@triton.jit
def unguarded_sum_kernel(source, total, count, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    tl.store(total, tl.sum(tl.load(source + lanes, lanes < count)))


@triton.jit
def or_else_kernel(source, target, BLOCK: tl.constexpr):
    lane = tl.program_id(0) + tl.arange(0, BLOCK)
    tl.store(target + lane, tl.load(source + lane, lane == 1, other=lane.to(tl.float32)))


@triton.jit
def matmul_kernel(a, b, out, SIZE: tl.constexpr):
    square = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    tl.store(out + square, tl.dot(tl.load(a + square), tl.load(b + square)))


@triton.jit
def arithmetic_kernel(a, b, out, scale, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    x, y = tl.load(a + lanes), tl.load(b + lanes)
    tl.store(out + lanes, x * x - y)
    tl.store(out + BLOCK + lanes, x * y - y)
    tl.store(out + 2 * BLOCK + lanes, tl.where(x < y, -x, y))
    tl.store(out + 3 * BLOCK + lanes, x * scale)
    tl.store(out + 4 * BLOCK + lanes, libdevice.tanh(x.to(tl.float32)).to(tl.bfloat16))
    tl.store(out + 5 * BLOCK + lanes, tl.max(x) + tl.zeros_like(x))


def copy(source, target, count=None, shift=0):
    count = len(target) if count is None else count
    copy_kernel[(1,)](source, target, count, shift, triton.next_power_of_2(count))
    return target


@torch.library.custom_op("binac_sim::add_copy_", mutates_args=["total"])
def add_copy_(total: torch.Tensor, term: torch.Tensor) -> None:
    total += copy(term, torch.empty_like(term))


@torch.library.custom_op("binac_sim::scaled_by_first", mutates_args=())
def scaled_by_first(x: torch.Tensor) -> torch.Tensor:
    return x * x[0].item()
