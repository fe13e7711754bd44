"""Per-token log-probs of a stock transformers or PEFT model, with every shared prefix computed once."""

import math

import torch
from torch import Tensor, nn

from binac_fast.errors import UserError
from binac_fast.reuse.checks import surveyed
from binac_fast.reuse.packing import pack_rows
from binac_fast.reuse.patches import ForestPass


@torch.compiler.disable
def shared_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    loss_mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's log-prob given the tokens before it, and the entropy there: both fp32, of `input_ids`' shape [B, L].

    A row is the tokens that `attention_mask` keeps, closed up: padding takes no position, wherever it lies. Tokens that
    `loss_mask` keeps are scored, by default all. The others, the padding and each row's first token give 0. The entropy
    has no gradient. Pass `model` with its wrappers, such as DDP's; it is left as it was.
    """
    if not 0 < temperature < math.inf:
        raise UserError(f"temperature must be positive and finite, not {temperature}")
    flat, survey = surveyed(model)
    packed = pack_rows(input_ids, attention_mask, loss_mask, flat.head.out_features)
    if survey.limit and len(input_ids):  # transformers would let a row's unscored end change its scores too
        survey.limit.require(input_ids.shape[1] if attention_mask is None else int(attention_mask.sum(1).max()))
    logp, entropy = ForestPass(flat, survey, packed, temperature).run(model).to(input_ids.device)
    return packed.pad(logp), packed.pad(entropy.detach())
