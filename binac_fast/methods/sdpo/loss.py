"""SDPO's loss: GRPO's, plus self-distillation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from binac_fast.losses import per_token
from binac_fast.methods.grpo.loss import grpo_loss
from binac_fast.types import Example


def sdpo_loss(
    logp: Sequence[Tensor],
    examples: Sequence[Example],
    old_logp: Sequence[Tensor],
    ref_logp: Sequence[Tensor] | None,
    teacher_logp: Sequence[Tensor | None],
    *,
    weight: float,
    ratio_cap: float,
    **grpo_options: Any,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each reply that has a teacher adds `weight` times the mean of −min(ratio, cap) · advantage · logp.

    A token's advantage is the teacher's log-prob minus the policy's. Only the last factor carries a gradient.
    """
    loss, metrics = grpo_loss(logp, examples, old_logp, ref_logp, **grpo_options)
    new = torch.cat(list(logp))
    teacher = torch.cat([own if taught is None else taught for own, taught in zip(logp, teacher_logp, strict=True)])
    ratio = (new - torch.cat(list(old_logp))).exp().clamp(max=ratio_cap)
    weights = per_token([weight / len(row) for row in logp], examples, new.device)
    return loss - (weights * (ratio * (teacher - new)).detach() * new).sum(), metrics
