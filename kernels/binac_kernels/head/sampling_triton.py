"""Sampling in two kernels: one sums every block of the vocabulary, the other walks the sums and then one block."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from binac_kernels.head.math_triton import tanh

BLOCK_V = 2048
WARPS = 4


@triton.jit
def _below(logits, peak, temperature, softcap):
    """How far each scaled logit lies below the scaled `peak`: exactly 0 at the peak and -inf for -inf."""
    absent = logits == -float("inf")
    finite = tl.where(absent, 0.0, logits)
    gap = finite - peak if softcap is None else softcap * (tanh(finite / softcap) - tanh(peak / softcap))
    return tl.where(absent, -float("inf"), tl.where((logits == peak) | (gap > 0), 0.0, gap / temperature))


@triton.jit
def _load_block(row_ptr, block, stride_v, vocab, BLOCK_V: tl.constexpr):
    tokens = block.to(tl.int64) * BLOCK_V + tl.arange(0, BLOCK_V)
    return tl.load(row_ptr + tokens * stride_v, mask=tokens < vocab, other=-float("inf"))


@triton.jit
def _invert(masses, index, point):
    """The first entry with mass whose running sum exceeds `point`, else the last with mass."""
    last = tl.max(tl.where(masses > 0, index, 0))
    return tl.min(tl.where((tl.cumsum(masses, 0) > point) & (masses > 0), index, last))


@triton.jit
def _first_largest(values, index):
    return tl.min(tl.where(values < tl.max(values), tl.max(index), index))


@triton.jit
def _row_temperature(temperature, temperatures_ptr, row):
    """The temperature to divide by, and whether the row is greedy."""
    if temperatures_ptr is not None:
        temperature = tl.load(temperatures_ptr + row)
    return tl.where(temperature == 0, 1.0, temperature), temperature == 0


@triton.jit
def sum_kernel(
    logits_ptr, sums_ptr, stride_b, stride_v, vocab, temperature, temperatures_ptr, softcap, BLOCK_V: tl.constexpr
):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    temperature, _ = _row_temperature(temperature, temperatures_ptr, row)
    logits = _load_block(logits_ptr + row * stride_b, block, stride_v, vocab, BLOCK_V)
    peak = tl.max(logits)
    out_ptr = sums_ptr + (row * tl.num_programs(1) + block) * 2
    tl.store(out_ptr, peak)
    tl.store(out_ptr + 1, tl.sum(tl.exp(_below(logits, peak, temperature, softcap))))


@triton.jit
def pick_kernel(
    logits_ptr, sums_ptr, uniform_ptr, tokens_ptr, logp_ptr, stride_b, stride_v, vocab,
    temperature, temperatures_ptr, softcap, BLOCK_V: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    temperature, greedy = _row_temperature(temperature, temperatures_ptr, row)
    row_ptr = logits_ptr + row * stride_b
    count = tl.cdiv(vocab, BLOCK_V)
    blocks, offsets = tl.arange(0, BLOCKS), tl.arange(0, BLOCK_V)
    sum_ptrs = sums_ptr + (row * count + blocks) * 2
    peaks = tl.load(sum_ptrs, mask=blocks < count, other=-float("inf"))
    peak = tl.max(peaks)
    masses = tl.load(sum_ptrs + 1, mask=blocks < count, other=0.0) * tl.exp(_below(peaks, peak, temperature, softcap))
    mass = tl.sum(masses)

    point = tl.load(uniform_ptr + row) * mass
    block = tl.where(greedy, _first_largest(peaks, blocks), _invert(masses, blocks, point))
    logits = _load_block(row_ptr, block, stride_v, vocab, BLOCK_V)
    z = _below(logits, peak, temperature, softcap)
    left = point - tl.sum(tl.where(blocks < block, masses, 0.0))
    offset = tl.where(greedy, _first_largest(logits, offsets), _invert(tl.exp(z), offsets, left))
    tl.store(tokens_ptr + row, tl.minimum(block * BLOCK_V + offset, vocab - 1).to(tl.int64))
    tl.store(logp_ptr + row, tl.sum(tl.where(offsets == offset, z, 0.0)) - tl.log(mass))


def sample(
    logits: Tensor, uniform: Tensor, temperature: float | Tensor, softcap: float | None
) -> tuple[Tensor, Tensor]:
    batch, vocab = logits.shape
    count = triton.cdiv(vocab, BLOCK_V)
    sums = logits.new_empty(batch, count, 2)  # each block's largest logit, and its mass relative to that
    tokens, logp = logits.new_empty(batch, dtype=torch.int64), logits.new_empty(batch)
    scaling = (None, temperature.contiguous()) if isinstance(temperature, Tensor) else (float(temperature), None)
    shared = (*logits.stride(), vocab, *scaling, softcap)
    with torch.cuda.device_of(logits):
        sum_kernel[(batch, count)](logits, sums, *shared, BLOCK_V=BLOCK_V, num_warps=WARPS)
        pick_kernel[(batch,)](
            logits, sums, uniform.contiguous(), tokens, logp, *shared,
            BLOCK_V=BLOCK_V, BLOCKS=triton.next_power_of_2(count), num_warps=WARPS,
        )  # fmt: skip
    return tokens, logp
