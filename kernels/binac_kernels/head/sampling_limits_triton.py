"""Find the least logit that top-k and top-p keep, by a radix select instead of a sort.

A logit's 32 bits are three digits. Each pass tallies one digit of the logits that share the digits found so far: by
count for top-k, and then by mass for top-p. The tallies are integers, so the order of the atomic additions cannot
change them. A pass skips the rows without its limit, and the blocks whose largest logit is too small to matter.
"""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from binac_kernels.head.sampling_blocks_triton import PER_ROW, below, load_block, load_sums, row_temperature

DIGITS, BITS = tl.constexpr(3), tl.constexpr(11)
BINS = tl.constexpr(2**BITS.value)
UNIT = tl.constexpr(2.0**40)  # the mass of a row's likeliest token in a tally
CHUNK = tl.constexpr(8)  # blocks a program, which share one reading of the earlier tallies
OPTIONS = {"num_warps": 8, "num_stages": 1}


def find_cuts(
    logits: Tensor, sums: Tensor, limits: tuple[Tensor, Tensor], *shared: Any, **sizes: int
) -> tuple[Tensor, Tensor]:
    """The cuts [B, 2] and what they keep of each block [B, blocks, 2].

    A cut is the least logit that is kept, -inf for a row that keeps all, and how many tokens with that logit are kept.
    A block has the mass of its tokens above the cut, and the number of those on it.
    """
    (batch, count, _), steps = sums.shape, 2 * DIGITS.value
    tallies = logits.new_zeros(batch, steps, BINS.value, dtype=torch.int64)
    cuts, kept = logits.new_empty(batch, 2), torch.empty_like(sums)
    inputs = logits, sums, tallies, *(limit.contiguous() for limit in limits), *shared
    grid = batch, triton.cdiv(count, CHUNK.value)
    for step in range(steps):
        tally_kernel[grid](*inputs, step, **sizes, **OPTIONS)
    cut_kernel[grid](*inputs, cuts, kept, **sizes, **OPTIONS)
    return cuts, kept


@triton.jit
def _key(logits):
    """An int32 in the same order as the logit. Both zeros have the key 0."""
    bits = logits.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _logit(key):
    return tl.abs(key).to(tl.float32, bitcast=True) * tl.where(key < 0, -1.0, 1.0)


@triton.jit
def _mass(logits, peak, temperature, softcap):
    return (tl.exp(below(logits, peak, temperature, softcap)) * UNIT).to(tl.int64)


@triton.jit
def _limits(top_k_ptr, top_p_ptr, row, greedy, vocab):
    top_k = tl.minimum(tl.load(top_k_ptr + row), vocab).to(tl.int64)
    return tl.where(greedy | (top_k == vocab), 0, top_k), tl.where(greedy, 1.0, tl.load(top_p_ptr + row))


@triton.jit
def _search(tallies_ptr, digits, wanted):
    """Follow the first `digits` tallies to the key at which the sum from the largest key down reaches `wanted`.

    Returns the leading digits that bin 0 of the next tally stands for, which after all digits is the key itself, and
    how much of `wanted` the larger keys leave.
    """
    bins, prefix = tl.arange(0, BINS), tl.full((), -BINS // 2, tl.int32)
    for digit in range(digits):
        tally = tl.load(tallies_ptr + digit * BINS + bins)
        total = tl.sum(tally)
        wanted = tl.minimum(wanted, total)
        chosen = tl.min(tl.where(total - tl.cumsum(tally, 0) < wanted, bins, BINS - 1))
        wanted -= tl.sum(tl.where(bins > chosen, tally, 0))
        prefix = (prefix + chosen) * tl.where(digit < DIGITS - 1, BINS, 1)
    return prefix, wanted


@triton.jit
def _search_by_mass(tallies_ptr, digits, top_k, top_p, mass):
    """Top-p is a share of what top-k has left, which is all that the first tally of masses then holds."""
    tallies_ptr += DIGITS * BINS
    total = mass.to(tl.float64) * UNIT
    if (top_k > 0) & (digits > 0):
        total = tl.sum(tl.load(tallies_ptr + tl.arange(0, BINS))).to(tl.float64)
    return _search(tallies_ptr, digits, tl.maximum(tl.ceil(total * top_p).to(tl.int64), 1))


@triton.jit(do_not_specialize=["step"], do_not_specialize_on_alignment=PER_ROW)
def tally_kernel(
    logits_ptr, sums_ptr, tallies_ptr, top_k_ptr, top_p_ptr, stride_b, stride_v, vocab,
    temperature, temperatures_ptr, softcap, step, BLOCK_V: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row, first, count = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK, tl.cdiv(vocab, BLOCK_V)
    temperature, greedy = row_temperature(temperature, temperatures_ptr, row)
    top_k, top_p = _limits(top_k_ptr, top_p_ptr, row, greedy, vocab)
    by_mass, digit = step >= DIGITS, step % DIGITS
    if tl.where(by_mass, top_p < 1, top_k > 0):
        sums_ptr += row * count * 2
        tallies_ptr += row * (2 * DIGITS * BINS)
        peaks, masses = load_sums(sums_ptr, count, temperature, softcap, BLOCKS)
        peak, mass = tl.max(peaks), tl.sum(masses)

        # Most tokens lie below a bound on the cut that is known already. They need no atomic addition.
        floor, lightest = _key(tl.full((), -float("inf"), tl.float32)), tl.full((), 1, tl.int64)
        if by_mass:
            prefix, _ = _search_by_mass(tallies_ptr, digit, top_k, top_p, mass)
            if top_k > 0:
                floor, _ = _search(tallies_ptr, DIGITS, top_k)
            else:  # a whole vocabulary of lighter tokens would hold half of the mass that top-p drops
                lightest += ((1 - top_p) * mass * (UNIT / 2) / vocab).to(tl.int64)
        else:
            prefix, _ = _search(tallies_ptr, digit, top_k)
            ranks = tl.sum((peaks[None, :] >= peaks[:, None]).to(tl.int32), 1)
            floor = _key(tl.max(tl.where(ranks >= top_k, peaks, -float("inf"))))  # the kth largest of the peaks

        shift = (DIGITS - 1 - digit) * BITS
        for block in range(first, tl.minimum(first + CHUNK, count)):
            top = tl.load(sums_ptr + 2 * block)
            heavy = (step < DIGITS) | (_mass(top, peak, temperature, softcap) >= lightest)
            if heavy & (_key(top) >= floor) & (_key(top) >> shift >= prefix):
                logits = load_block(logits_ptr + row * stride_b, block, stride_v, vocab, BLOCK_V)
                keys, weights = _key(logits), tl.where(by_mass, _mass(logits, peak, temperature, softcap), 1)
                bins = (keys >> shift) - prefix
                counted = (bins >= 0) & (bins < BINS) & (keys >= floor) & (weights >= lightest)
                tl.atomic_add(tallies_ptr + step * BINS + bins, weights, mask=counted, sem="relaxed")


@triton.jit(do_not_specialize_on_alignment=PER_ROW)
def cut_kernel(
    logits_ptr, sums_ptr, tallies_ptr, top_k_ptr, top_p_ptr, stride_b, stride_v, vocab,
    temperature, temperatures_ptr, softcap, cuts_ptr, kept_ptr, BLOCK_V: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    row, first, count = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK, tl.cdiv(vocab, BLOCK_V)
    temperature, greedy = row_temperature(temperature, temperatures_ptr, row)
    top_k, top_p = _limits(top_k_ptr, top_p_ptr, row, greedy, vocab)
    sums_ptr += row * count * 2
    tallies_ptr += row * (2 * DIGITS * BINS)
    peaks, masses = load_sums(sums_ptr, count, temperature, softcap, BLOCKS)
    peak = tl.max(peaks)

    least, ties = tl.full((), -float("inf"), tl.float32), tl.full((), float("inf"), tl.float32)
    if top_p < 1:
        key, left = _search_by_mass(tallies_ptr, DIGITS, top_k, top_p, tl.sum(masses))
        least = _logit(key)
        ties = tl.cdiv(left, tl.maximum(_mass(least, peak, temperature, softcap), 1)).to(tl.float32)
    elif top_k > 0:
        least = _logit(_search(tallies_ptr, DIGITS, top_k)[0])
    if first == 0:
        tl.store(cuts_ptr + 2 * row, least)
        tl.store(cuts_ptr + 2 * row + 1, ties)

    for block in range(first, tl.minimum(first + CHUNK, count)):
        above, tied = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
        if (least > -float("inf")) & (tl.load(sums_ptr + 2 * block) >= least):
            logits = load_block(logits_ptr + row * stride_b, block, stride_v, vocab, BLOCK_V)
            above = tl.sum(tl.where(logits > least, tl.exp(below(logits, peak, temperature, softcap)), 0.0))
            tied = tl.sum((logits == least).to(tl.float32))
        tl.store(kept_ptr + (row * count + block) * 2, above)
        tl.store(kept_ptr + (row * count + block) * 2 + 1, tied)
