"""Draw tokens by the inverse CDF: first a block of the vocabulary, then a token within it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from binac_kernels import cpu
from binac_kernels.autocast import autocast
from binac_kernels.backend import Backend, check_backend, uses_native, uses_triton
from binac_kernels.checks import check_kind, check_positive, shape_of
from binac_kernels.head.checks import check_per_row, check_scaling
from binac_kernels.head.sampling_limits import both_limits, capped, sample_within_limits

BLOCK = 256  # a cumulative sum is serial on a CPU, so it only ever runs over the blocks, or within one


def sample_tokens(
    logits: Tensor,
    uniform: Tensor,
    temperature: float | Tensor,
    softcap: float | None = None,
    *,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """For each row of fp32 `logits` [B, V], the first token whose CDF exceeds `uniform` [B], and its log-prob.

    `temperature` is a number or fp32 [B]. At 0 the first largest logit is taken, and its log-prob given at
    temperature 1. A logit of -inf is never drawn.

    `top_k` and `top_p` [B] narrow each row's draw to the tokens that transformers' warpers keep, top-k first. A top-k
    of 0 and a top-p of 1 keep all. The log-prob is still that of the whole distribution, as a trainer computes it.
    """
    check_kind("a tensor", logits=logits, uniform=uniform)
    logits = autocast(logits, torch.float32)
    if logits.ndim != 2 or logits.shape[1] == 0 or logits.dtype != torch.float32:
        raise ValueError(f"logits must be fp32 [B, V], not {logits.dtype} {shape_of(logits)}")
    check_per_row("uniform", uniform, logits, torch.float32)
    temperatures = None
    if isinstance(temperature, Tensor):
        check_per_row("temperature", temperature, logits, torch.float32)
        temperatures, temperature = temperature.detach(), 1.0
    check_kind("a tensor or None", top_k=top_k, top_p=top_p)
    if top_k is not None:
        check_per_row("top_k", top_k, logits, torch.int32, torch.int64, torch.float32)
    if top_p is not None:
        check_per_row("top_p", top_p, logits, torch.float32)
    check_scaling(temperature, softcap)
    check_backend(backend)
    top_k, top_p = (None if limit is None else limit.detach() for limit in (top_k, top_p))
    return _sample_tokens(logits.detach(), uniform.detach(), temperature, softcap, backend, temperatures, top_k, top_p)


@torch.library.custom_op("binac::sample_tokens", mutates_args=())
def _sample_tokens(
    logits: Tensor, uniform: Tensor, temperature: float, softcap: float | None, backend: str,
    temperatures: Tensor | None = None, top_k: Tensor | None = None, top_p: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    check_positive(temperature=temperature or None, softcap=softcap)
    if temperatures is not None and temperatures.is_cpu and not ((temperatures >= 0) & temperatures.isfinite()).all():
        raise ValueError("each temperature must be 0, or positive and finite")
    if top_k is not None and top_k.is_cpu and not (top_k >= 0).all():
        raise ValueError("each top_k must be at least 0")
    if top_p is not None and top_p.is_cpu and not ((top_p >= 0) & (top_p <= 1)).all():
        raise ValueError("each top_p must be in [0, 1]")
    given, limits = temperature if temperatures is None else temperatures, both_limits(uniform, top_k, top_p)
    if uses_triton(backend, logits):
        from binac_kernels.head.sampling_triton import sample

        return sample(logits, uniform, given, softcap, limits)
    sampler = cpu.sample if uses_native(backend, logits) else _sample
    return sample_within_limits(sampler, logits, uniform, torch.zeros_like(uniform).add_(given), softcap, limits)


@_sample_tokens.register_fake
def _(logits: Tensor, uniform: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return uniform.new_empty(uniform.shape, dtype=torch.int64), uniform.new_empty(uniform.shape)


def _sample(logits: Tensor, uniform: Tensor, temperatures: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    batch, vocab = logits.shape
    greedy = temperatures[:, None] == 0
    temperatures = temperatures[:, None].masked_fill(greedy, 1)
    z = capped(logits, softcap)
    peak = z.amax(1, keepdim=True)
    powers = (z - peak).div_(temperatures).exp_()
    if vocab % BLOCK:
        powers = pad(powers, (0, -vocab % BLOCK))
    blocks = powers.unflatten(1, (-1, BLOCK))
    masses = blocks.sum(2)
    mass = masses.sum(1, keepdim=True)
    block, left = _invert(masses, uniform[:, None] * mass)
    offset, _ = _invert(blocks[torch.arange(batch, device=logits.device), block[:, 0]], left)
    tokens = torch.where(greedy, logits.argmax(1, keepdim=True), block * BLOCK + offset)
    logp = (z.gather(1, tokens) - peak) / temperatures - mass.log()
    return tokens[:, 0], logp[:, 0]


def _invert(masses: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
    """The first entry with mass whose running sum exceeds `point`, else the last with mass; and how far in it lies."""
    index = torch.arange(masses.shape[1], device=masses.device)
    running = masses.cumsum(1)
    last = (index * (masses > 0)).amax(1, keepdim=True)
    chosen = torch.where((running > point) & (masses > 0), index, last).amin(1, keepdim=True)
    return chosen, point - pad(running, (1, 0)).gather(1, chosen)
