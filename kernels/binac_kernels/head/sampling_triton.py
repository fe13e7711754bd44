"""Sampling in two kernels: one sums every block of the vocabulary, the other walks the sums and then one block.

Under top-k or top-p, `find_cuts` runs between them.
"""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from binac_kernels.head.sampling_blocks_triton import PER_ROW, below, load_block, load_sums, row_temperature
from binac_kernels.head.sampling_limits_triton import find_cuts

BLOCK_V = 2048
WARPS = 4


@triton.jit
def _invert(masses, index, point):
    """The first entry with mass whose running sum exceeds `point`, else the last with mass."""
    last = tl.max(tl.where(masses > 0, index, 0))
    return tl.min(tl.where((tl.cumsum(masses, 0) > point) & (masses > 0), index, last))


@triton.jit
def _first_largest(values, index):
    return tl.min(tl.where(values < tl.max(values), tl.max(index), index))


@triton.jit
def _take_from_the_end(counts, total):
    """How much each entry gives, if the last ones give all they have until `total` is reached."""
    later = tl.sum(counts) - tl.cumsum(counts, 0)
    return tl.minimum(tl.maximum(total - later, 0.0), counts)


@triton.jit(do_not_specialize_on_alignment=PER_ROW)
def sum_kernel(
    logits_ptr, sums_ptr, stride_b, stride_v, vocab, temperature, temperatures_ptr, softcap, BLOCK_V: tl.constexpr
):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    temperature, _ = row_temperature(temperature, temperatures_ptr, row)
    logits = load_block(logits_ptr + row * stride_b, block, stride_v, vocab, BLOCK_V)
    peak = tl.max(logits)
    out_ptr = sums_ptr + (row * tl.num_programs(1) + block) * 2
    tl.store(out_ptr, peak)
    tl.store(out_ptr + 1, tl.sum(tl.exp(below(logits, peak, temperature, softcap))))


@triton.jit(do_not_specialize_on_alignment=PER_ROW)
def pick_kernel(
    logits_ptr, sums_ptr, cuts_ptr, kept_ptr, uniform_ptr, tokens_ptr, logp_ptr, stride_b, stride_v, vocab,
    temperature, temperatures_ptr, softcap, BLOCK_V: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row, count = tl.program_id(0).to(tl.int64), tl.cdiv(vocab, BLOCK_V)
    temperature, greedy = row_temperature(temperature, temperatures_ptr, row)
    blocks, offsets = tl.arange(0, BLOCKS), tl.arange(0, BLOCK_V)
    peaks, masses = load_sums(sums_ptr + row * count * 2, count, temperature, softcap, BLOCKS)
    peak, whole_mass = tl.max(peaks), tl.sum(masses)
    if cuts_ptr is not None:
        least, kept_ptrs = tl.load(cuts_ptr + 2 * row), kept_ptr + (row * count + blocks) * 2
        above = tl.load(kept_ptrs, mask=blocks < count, other=0.0)
        ties = tl.load(kept_ptrs + 1, mask=blocks < count, other=0.0)
        ties = _take_from_the_end(ties, tl.load(cuts_ptr + 2 * row + 1))
        kept = above + ties * tl.exp(below(least, peak, temperature, softcap))
        masses = tl.where(least > -float("inf"), kept, masses)

    point = tl.load(uniform_ptr + row) * tl.sum(masses)
    block = tl.where(greedy, _first_largest(peaks, blocks), _invert(masses, blocks, point))
    logits = load_block(logits_ptr + row * stride_b, block, stride_v, vocab, BLOCK_V)
    z = below(logits, peak, temperature, softcap)
    chances = tl.exp(z)
    if cuts_ptr is not None:
        tied = _take_from_the_end((logits == least).to(tl.float32), tl.sum(tl.where(blocks == block, ties, 0.0)))
        chances = tl.where((logits < least) | ((logits == least) & (tied == 0)), 0.0, chances)
    left = point - tl.sum(tl.where(blocks < block, masses, 0.0))
    offset = tl.where(greedy, _first_largest(logits, offsets), _invert(chances, offsets, left))
    tl.store(tokens_ptr + row, tl.minimum(block * BLOCK_V + offset, vocab - 1).to(tl.int64))
    tl.store(logp_ptr + row, tl.sum(tl.where(offsets == offset, z, 0.0)) - tl.log(whole_mass))


def sample(
    logits: Tensor, uniform: Tensor, temperature: float | Tensor, softcap: float | None,
    limits: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    batch, vocab = logits.shape
    count = triton.cdiv(vocab, BLOCK_V)
    sums = logits.new_empty(batch, count, 2)  # each block's largest logit, and its mass relative to that
    tokens, logp = logits.new_empty(batch, dtype=torch.int64), logits.new_empty(batch)
    scaling = (None, temperature.contiguous()) if isinstance(temperature, Tensor) else (float(temperature), None)
    shared = (*logits.stride(), vocab, *scaling, softcap)
    sizes = {"BLOCK_V": BLOCK_V, "BLOCKS": triton.next_power_of_2(count)}
    with torch.cuda.device_of(logits):
        sum_kernel[(batch, count)](logits, sums, *shared, BLOCK_V=BLOCK_V, num_warps=WARPS)
        cuts = (None, None) if limits is None else find_cuts(logits, sums, limits, *shared, **sizes)
        pick_kernel[(batch,)](
            logits, sums, *cuts, uniform.contiguous(), tokens, logp, *shared, **sizes, num_warps=WARPS
        )
    return tokens, logp
