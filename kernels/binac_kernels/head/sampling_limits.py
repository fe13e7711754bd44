"""Top-k and top-p in torch ops, around any sampler of the whole distribution."""

from collections.abc import Callable

import torch
from torch import Tensor

FIRST_WIDTH = 256  # a CPU sorts so many of the likeliest tokens, and takes more only if it may need them
Sampler = Callable[[Tensor, Tensor, Tensor, float | None], tuple[Tensor, Tensor]]
"""(logits, uniform, temperatures, softcap) -> (tokens, log-probs)"""


def both_limits(uniform: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """If only one limit is given, the other is filled with the value that keeps every token."""
    if top_k is None and top_p is None:
        return None
    return torch.zeros_like(uniform) if top_k is None else top_k, torch.ones_like(uniform) if top_p is None else top_p


def sample_within_limits(
    sample: Sampler, logits: Tensor, uniform: Tensor, temperatures: Tensor, softcap: float | None,
    limits: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """What `sample_tokens` returns. `limits` holds each row's top-k and top-p. Only on a CPU is a value read."""
    free, free_logp = sample(logits, uniform, temperatures, softcap)
    if limits is None or not len(logits):
        return free, free_logp
    vocab = logits.shape[1]
    top_k, top_p = limits[0].clamp(max=vocab).long()[:, None], limits[1][:, None]
    limited = (temperatures[:, None] > 0) & ((top_k > 0) | (top_p < 1))

    def logp(values: Tensor) -> Tensor:
        """The free draw's log-prob gives the normaliser, which saves a pass over the vocabulary."""
        gap = capped(values, softcap) - capped(logits.gather(1, free[:, None]), softcap)
        return gap / temperatures[:, None].where(limited, 1) + free_logp[:, None]

    width = min(max(FIRST_WIDTH, int(top_k.max()) + 1), vocab) if logits.is_cpu else vocab
    while True:
        top = logits.topk(width).values
        allowed = (top >= top.gather(1, (top_k - 1).clamp(min=0))) | (top_k <= 0)
        chances = logp(top).exp() * allowed
        running = chances.cumsum(1)
        kept = allowed & ((running - chances < top_p * running[:, -1:].where(top_k > 0, 1)) | (top_p >= 1))
        kept[:, 0].fill_(True)
        least = top.where(kept, torch.inf).amin(1, keepdim=True).where(limited, -torch.inf)
        may_go_on = limited & (top[:, -1:] > -torch.inf) & allowed[:, -1:].where(top_k > 0, top[:, -1:] >= least)
        if width == vocab or not may_go_on.any():
            break
        width = min(8 * width, vocab)

    dropped = logits < least
    surplus = ((top == least) & ~kept & limited).sum(1, keepdim=True)  # of the tokens that tie with the last one kept
    if not logits.is_cpu or surplus.any():
        tied = logits == least
        dropped |= tied & (tied.cumsum(1, dtype=torch.int32) <= surplus)
    tokens, _ = sample(torch.where(dropped, -torch.inf, logits), uniform, temperatures, softcap)
    return tokens, logp(logits.gather(1, tokens[:, None]))[:, 0].where(limited[:, 0], free_logp)


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    """A logit of -inf stays so."""
    if softcap is None:
        return logits
    return (logits / softcap).tanh_().mul_(softcap).masked_fill_(logits.isneginf(), -torch.inf)
