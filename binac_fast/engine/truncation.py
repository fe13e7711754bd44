"""Sampling under top-k and top-p.

The log-prob is that of the whole distribution, as in TRL. It is what the learner computes, so the ratio is 1 on policy.
"""

import torch
from torch import Tensor

from binac_fast.model.backends import ModelBackend

FIRST_WIDTH = 256  # of the likeliest tokens that a CPU sorts. It takes more only if they are all kept


def sample_truncated(
    backend: ModelBackend, logits: Tensor, uniform: Tensor, temperatures: Tensor, top_k: Tensor, top_p: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row has its own limits: `top_k` 0 and `top_p` 1 are none. As in transformers, top-k comes first."""
    vocabulary, cap = logits.shape[1], backend.spec.logit_softcap
    some, some_logp = backend.sample(logits, uniform, temperatures)
    limited = (temperatures > 0) & ((top_k > 0) | (top_p < 1))

    def logp(values: Tensor) -> Tensor:
        ours, known = (x if cap is None else cap * (x / cap).tanh() for x in (values, logits.gather(1, some[:, None])))
        return (ours - known) / temperatures.where(limited, 1)[:, None] + some_logp[:, None]

    width = min(max(FIRST_WIDTH, int(top_k.max()) + 1), vocabulary) if logits.is_cpu else vocabulary
    while True:
        top = logits.topk(width).values
        allowed = torch.arange(width, device=logits.device) < top_k.where(top_k > 0, vocabulary)[:, None]
        chances = logp(top).exp() * allowed
        running = chances.cumsum(1)
        kept = allowed & (running - chances < (top_p * running[:, -1].where(top_k > 0, 1))[:, None])
        if width == vocabulary or not (kept[:, -1] & limited).any():
            break
        width = min(8 * width, vocabulary)
    least = top.where(kept, torch.inf).amin(1).minimum(top[:, 0]).where(limited, -torch.inf)
    tokens, _ = backend.sample(logits.masked_fill(logits < least[:, None], -torch.inf), uniform, temperatures)
    return tokens, logp(logits.gather(1, tokens[:, None]))[:, 0].where(limited, some_logp)
