"""The loss that distils replies which were sampled in another context."""

from collections.abc import Sequence

import torch
from torch import Tensor

from binac_fast.losses import per_token
from binac_fast.types import Example

FLOOR = -5.0  # no token is pushed further down than this log-prob, since that loss has no lower bound


def imitation_loss(logp: Sequence[Tensor], examples: Sequence[Example]) -> tuple[Tensor, dict[str, Tensor]]:
    """−weight · (reward − baseline) · logp, summed over the tokens. It has no importance ratio and no KL term."""
    tokens = torch.cat(list(logp))
    scales = per_token([example.weight * example.advantage() for example in examples], examples, tokens.device)
    masked = (tokens.detach() < FLOOR) & (scales < 0)
    return -(scales.masked_fill(masked, 0) * tokens).sum(), {"masked_ratio": masked}
