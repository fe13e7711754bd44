"""The two steps of the sweep in torch ops."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from binac_kernels.head.layout import ABSENT, IGNORE, Scores, Signals, Softmax
from binac_kernels.head.objective import Policy, policy_terms

# torch takes exp and tanh from MKL, which on AMD CPUs is five times slower than its own exp2 and expm1.
LOG2_E = math.log2(math.e)
NEGLIGIBLE = -80.0  # 2⁻⁸⁰ is lost in a sum that is at least 1, and denormals slow a CPU's exp and GEMM


def absorb(
    logits: Tensor,
    columns: Tensor,
    softmax: Tensor,
    mix: Tensor | None,
    total: Tensor | None,
    temperature: float,
    softcap: float | None,
) -> None:
    """Add a tile of raw `logits`, which is overwritten, to the running `softmax`.

    `columns` is each target's place relative to the tile. `mix` receives exp(z − peak) times the softcap's derivative,
    with 0 for the target, and `total`, the sum so far of mix · weight, is rescaled to the new peak.
    """
    state = Softmax(*softmax)
    inside = (columns >= 0) & (columns < logits.shape[1])
    column = columns.clamp(0, logits.shape[1] - 1)[:, None]
    if softcap is not None:
        logits.mul_(2 / softcap).clamp_(max=40).expm1_().div_(logits + 2)  # tanh(logits / softcap)
        slope = logits.square().neg_().add_(1)
        torch.where(inside, slope.gather(1, column)[:, 0], state.target_slope, out=state.target_slope)
    if (scale := (softcap or 1) / temperature) != 1:
        logits.mul_(scale)
    picked = logits.gather(1, column)
    torch.where(inside, picked[:, 0], state.target, out=state.target)
    logits.scatter_(1, column, picked.masked_fill_(inside[:, None], ABSENT))

    peak = torch.maximum(state.peak, logits.amax(1))
    drop = state.peak - peak
    decay = drop.exp()
    powers = mix if mix is not None and mix.dtype == torch.float32 else torch.empty_like(logits)
    torch.exp2(logits.sub_(peak[:, None]).mul_(LOG2_E).clamp_(min=NEGLIGIBLE), out=powers)
    state.moment.addcmul_(state.mass, drop).mul_(decay).add_(logits.mul_(powers).sum(1), alpha=1 / LOG2_E)
    state.mass.mul_(decay).add_(powers.sum(1))
    state.peak.copy_(peak)
    if mix is not None:
        mix.copy_(powers if softcap is None else powers.mul_(slope))
    if total is not None:
        total.mul_(decay[:, None])


def finish(
    softmax: Tensor,
    targets: Tensor,
    weight: Tensor,
    signals: Tensor | None,
    policy: Policy | None,
    scores: Tensor,
    total: Tensor | None,
    temperature: float,
) -> None:
    """Fill `scores` from the finished `softmax`, and turn `total` into d value / d hidden."""
    state = Softmax(*softmax)
    log_mass = state.mass.log()
    odds = state.target - state.peak - log_mass  # log p / (1 − p), from which both keep their relative accuracy
    logp, logq = logsigmoid(odds), logsigmoid(-odds)
    entropy = logq.exp() * (log_mass - state.moment / state.mass - logq) - logp.exp() * logp

    value, slope, kl, clipped = logp, torch.ones_like(logp), torch.zeros_like(logp), torch.zeros_like(logp)
    if signals is not None and policy is not None:
        given = Signals(*signals)
        loss, slope, kl, clipped = policy_terms(logp, given, policy)
        value, slope = (torch.where(given.row_weight == 0, 0, given.row_weight * term) for term in (loss, slope))
    pull = torch.where(slope == 0, 0, slope * logq.exp() / temperature)
    results = Scores(value, logp, entropy, kl, clipped, state.peak + log_mass, state.target_slope, pull)
    scores.copy_(torch.stack(results)).masked_fill_(targets == IGNORE, 0)

    if total is not None:
        pull = Scores(*scores).pull[:, None]
        total.div_(-state.mass[:, None]).addcmul_(weight[targets.clamp(min=0)], state.target_slope[:, None])
        total.mul_(pull).masked_fill_(pull == 0, 0)
