"""TRL's GRPOTrainer with its log-probs from `shared_logprobs`. Only this module needs TRL."""

from typing import Any

import torch
from torch import Tensor, nn
from trl import GRPOTrainer
from trl.trainer.utils import split_tensor_dict

from binac_fast.errors import UserError
from binac_fast.reuse.checks import causal_lm
from binac_fast.reuse.logprobs import shared_logprobs

# The losses that add up a term for each row, with a weight that no other row of the micro-batch affects.
ROW_WISE_LOSSES = ("grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")


class SharedPrefixGRPOTrainer(GRPOTrainer):
    """It takes GRPOTrainer's arguments and gives its gradient. Sampling and the loss remain TRL's."""

    args: Any
    model: Any

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.args.entropy_coef or self.args.use_adaptive_entropy:
            raise UserError("entropy_coef and use_adaptive_entropy are not supported: the entropy has no gradient")
        if self.args.cast_lm_head_to_fp32:
            raise UserError("cast_lm_head_to_fp32 is not supported; the logits are summed and kept in fp32 without it")
        causal_lm(self.model)  # refuse it before anything is sampled

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        images: Any = None,
        sampling_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, None]:
        if compute_aux_loss or images is not None:
            raise UserError("images and auxiliary losses are not supported; with experts, set router_aux_loss_coef=0")
        if sampling_mask is not None:
            raise UserError("log-probs over vLLM's truncated vocabulary are not supported: unset top_k, top_p, min_p")
        completion = torch.zeros_like(attention_mask)
        completion[:, -logits_to_keep:] = 1
        parts = (rows.split(batch_size or len(rows)) for rows in (input_ids, attention_mask, completion))
        with self.accelerator.autocast():
            scores = [shared_logprobs(model, *part, temperature=self.temperature) for part in zip(*parts, strict=True)]
        logp, entropy = (torch.cat(each)[:, -logits_to_keep:] for each in zip(*scores, strict=True))
        return logp, entropy if compute_entropy else None, None

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        if self.model.training:
            self._unshuffled = split_tensor_dict(batch, self.args.steps_per_generation)
        return batch

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        """TRL's shuffle scatters a group over the micro-batches. Undo it where that leaves every gradient the same."""
        shuffled, args = super()._prepare_inputs(generation_batch), self.args
        step_takes_every_row = args.gradient_accumulation_steps % args.steps_per_generation == 0
        row_wise = args.loss_type in ROW_WISE_LOSSES and args.top_entropy_quantile == 1
        if self.model.training and step_takes_every_row and row_wise:
            return self._unshuffled[self._step % args.steps_per_generation]
        return shuffled
