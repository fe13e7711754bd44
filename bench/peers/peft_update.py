"""An update in transformers + PEFT."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from bench.peers.losses import Batch
from bench.peers.models import factors
from bench.workloads import LR, MAX_GRAD_NORM
from binac_fast.types import Example, Update


class PeftUpdate:
    """Activated LoRA on separate rows. A micro-batch holds rows of one length, so none of its work is padding."""

    def __init__(self, model: Any, loss: Callable[[Batch], Tensor]) -> None:
        base = model.get_base_model()
        self.model, self.loss, self.device, self.head = model.train(), loss, base.device, base.lm_head.weight.detach()
        base.lm_head = torch.nn.Identity()  # the loss applies the head
        base.config.final_logit_softcapping = None  # which would now act on hidden states
        self.optimizers = {name: torch.optim.AdamW(factors(model, name), LR, fused=True) for name in model.peft_config}

    def apply(self, updates: list[Update], rows: int) -> tuple[float, dict[str, list[Any]]]:
        losses, gradients = [], {}
        for update in updates:
            self.model.set_adapter(update.adapter)
            optimizer = self.optimizers[update.adapter]
            optimizer.zero_grad()
            losses += self.backward(update, rows)
            weights = optimizer.param_groups[0]["params"]
            torch.nn.utils.clip_grad_norm_(weights, MAX_GRAD_NORM)
            optimizer.step()
            gradients[update.adapter] = [weight.grad for weight in weights]
        return float(torch.stack(losses).sum()), gradients

    def backward(self, update: Update, rows: int) -> list[Tensor]:
        """Each micro-batch's loss."""
        losses = []
        for _, run in groupby(sorted(update.examples, key=_shape), _shape):
            alike = list(run)
            for start in range(0, len(alike), rows):
                loss = self._loss(alike[start : start + rows]) / update.normaliser
                loss.backward()
                losses.append(loss.detach())
        return losses

    def _loss(self, examples: list[Example]) -> Tensor:
        replies, tensor = [example.completion for example in examples], partial(torch.tensor, device=self.device)
        ids, length = tensor([[*reply.context.ids, *reply.ids] for reply in replies]), len(replies[0].ids)
        offsets = [ids.shape[1] - 1 - reply.context.header for reply in replies]  # given, PEFT need not search
        hidden = self.model(input_ids=ids[:, :-1], logits_to_keep=length, use_cache=False, alora_offsets=offsets).logits
        old_logp, advantages = tensor([reply.logp for reply in replies]), tensor([e.reward for e in examples])
        return self.loss(Batch(hidden, self.head, ids[:, -length:].contiguous(), old_logp, advantages))


def _shape(example: Example) -> tuple[int, int]:
    return len(example.completion.context.ids), len(example.completion.ids)
