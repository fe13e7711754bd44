"""The recurrent ops on one sequence, a token at a time and in fp64."""

import torch
import torch.nn.functional as F
from torch import Tensor


def conv_reference(x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor, silu: bool) -> tuple[Tensor, Tensor]:
    """Return the outputs for `x` [T, C] after the inputs `tail` [W - 1, C], and the new tail."""
    line = torch.cat([tail.double(), x.double()])
    out = (line.unfold(0, weight.shape[1], 1) * weight.double()).sum(-1) + (0 if bias is None else bias.double())
    return F.silu(out) if silu else out, line[len(x) :]


def delta_reference(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs [T, Hv, V] after `state` [Hv, K, V], and the last state."""
    q, k, v, g, beta, state = (x.double() for x in (q, k, v, g, beta, state))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1)[..., None] for x in (q, k))
    outputs = []
    for query, key, value, decay, rate in zip(q, k, v, g.exp(), beta, strict=True):
        state = decay[:, None, None] * state
        state = state + key * (rate[:, None] * (value - (key * state).sum(1)))[:, None]
        outputs.append((query * state).sum(1) * query.shape[1] ** -0.5)
    return torch.stack(outputs), state
