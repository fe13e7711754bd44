"""The loss that imitates replies which were sampled in another context, or by another model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from binac_fast.losses import per_token
from binac_fast.types import Example


def imitation_loss(logp: Sequence[Tensor], examples: Sequence[Example]) -> Tensor:
    """−weight · (reward − baseline) · logp, summed over the tokens. It has no importance ratio and no KL term.

    Every example must have a positive advantage. With a negative one the loss would have no lower bound, and would push
    down the tokens that a wrong reply shares with a right one.
    """
    tokens = torch.cat(list(logp))
    scales = per_token([example.weight * example.advantage() for example in examples], examples, tokens.device)
    return -(scales * tokens).sum()
