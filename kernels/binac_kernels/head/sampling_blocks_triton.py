"""What the sampler's kernels share: a row's logits, in blocks, and each block's largest logit and mass."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from binac_kernels.head.math_triton import tanh

# These are often rows of one buffer, whose alignment would depend on the size of the batch.
PER_ROW = ["uniform_ptr", "temperatures_ptr", "top_k_ptr", "top_p_ptr"]


@triton.jit
def below(logits, peak, temperature, softcap):
    """How far each scaled logit lies below the scaled `peak`: exactly 0 at the peak and -inf for -inf."""
    absent = logits == -float("inf")
    finite = tl.where(absent, 0.0, logits)
    gap = finite - peak if softcap is None else softcap * (tanh(finite / softcap) - tanh(peak / softcap))
    return tl.where(absent, -float("inf"), tl.where((logits == peak) | (gap > 0), 0.0, gap / temperature))


@triton.jit
def load_block(row_ptr, block, stride_v, vocab, BLOCK_V: tl.constexpr):
    tokens = tl.cast(block, tl.int64) * BLOCK_V + tl.arange(0, BLOCK_V)
    return tl.load(row_ptr + tokens * stride_v, mask=tokens < vocab, other=-float("inf"))


@triton.jit
def load_sums(sums_ptr, count, temperature, softcap, BLOCKS: tl.constexpr):
    """The largest logit of each of a row's `count` blocks, and the block's mass relative to the row's largest."""
    blocks = tl.arange(0, BLOCKS)
    peaks = tl.load(sums_ptr + 2 * blocks, mask=blocks < count, other=-float("inf"))
    masses = tl.load(sums_ptr + 2 * blocks + 1, mask=blocks < count, other=0.0)
    return peaks, masses * tl.exp(below(peaks, tl.max(peaks), temperature, softcap))


@triton.jit
def row_temperature(temperature, temperatures_ptr, row):
    """The temperature to divide by, and whether the row is greedy."""
    if temperatures_ptr is not None:
        temperature = tl.load(temperatures_ptr + row)
    return tl.where(temperature == 0, 1.0, temperature), temperature == 0
