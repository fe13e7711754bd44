"""The two forms of GRPO's loss that the fused `policy_loss` does not have."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from binac_fast.losses import CLIP_RATIO, example_signals
from binac_fast.types import Example
from binac_kernels.head import Objective
from binac_kernels.head.layout import MAX_LOG_RATIO, Signals
from binac_kernels.head.objective import Policy, policy_terms


def grpo_loss(
    logp: Sequence[Tensor],
    examples: Sequence[Example],
    old_logp: Sequence[Tensor],
    ref_logp: Sequence[Tensor] | None,
    *,
    objective: Objective,
    sequence_ratio: bool,
    weighted_kl: bool,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The fused loss's terms, with two options. Each tensor in the arguments is one reply's, as [tokens].

    With `sequence_ratio`, a reply has one importance ratio, the geometric mean of its tokens' (GSPO). With
    `weighted_kl`, each token's KL term is multiplied by that token's own ratio.
    """
    new, old = torch.cat(list(logp)), torch.cat(list(old_logp))
    fixed = new.detach()
    ref = fixed if ref_logp is None else torch.cat(list(ref_logp))
    log_ratio = fixed - old
    if sequence_ratio:  # giving each token its reply's ratio yields the sequence-level loss and gradient
        replies = log_ratio.split([len(row) for row in logp])
        old = fixed - torch.cat([row.mean().expand_as(row) for row in replies])
    signals = Signals(old_logp=old, ref_logp=ref, **example_signals(examples, objective, new.device))
    policy = Policy(replace(objective, beta=0.0), has_old=True, has_ref=ref_logp is not None)
    losses, _, kl, clipped = policy_terms(new, signals, policy)
    if weighted_kl:
        # The second summand is 0, and gives the product its slope, ratio · (logp − ref_logp), even where k3 is bounded.
        kl = log_ratio.clamp(max=MAX_LOG_RATIO).exp() * (kl.detach() + (fixed - ref) * (new - fixed))
    metrics = {CLIP_RATIO: clipped} | ({} if ref_logp is None else {"kl": kl})
    return (signals.row_weight * (losses + objective.beta * kl)).sum(), metrics
