"""The gated delta rule on runs of unequal lengths, in torch ops and fp32.

It is the chunked form of Yang et al., "Gated Delta Networks" (2024). One triangular solve gives all of a chunk's writes
to the state, so only the chunks follow each other.
"""

import torch
from torch import Tensor

from binac_kernels.recurrent.layout import Stage
from binac_kernels.recurrent.pools import gather

EPSILON = 1e-6  # under the root of a length


def run(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, stage: Stage
) -> tuple[Tensor, Tensor]:
    """Return a stage's outputs [L, Hv, V], and its runs' last states [R, Hv, K, V]."""
    dtype, group, real = v.dtype, v.shape[1] // k.shape[1], (stage.chunks >= 0)[:, None]
    tokens, size = stage.chunks.maximum(~stage.chunks), stage.chunks.shape[1]
    q, k, v, g, beta = (gather(x, tokens).transpose(1, 2).float().contiguous() for x in (q, k, v, g, beta))
    q, k = (x * (x.square().sum(-1, keepdim=True) + EPSILON).rsqrt() for x in (q, k))
    q = q * q.shape[-1] ** -0.5
    q, k, kk, qk = (x.repeat_interleave(group, 1) if group > 1 else x for x in (q, k, k @ k.mT, q @ k.mT))

    # Padding neither decays the state nor writes to it.
    total, beta = (g * real).cumsum(-1)[..., None], (beta * real)[..., None]
    identity = torch.eye(size, dtype=torch.float32, device=v.device)
    later = torch.ones_like(identity, dtype=torch.bool).triu(1)
    between, so_far = (total - total.mT).masked_fill(later, -torch.inf).exp(), total.exp()
    solve = torch.linalg.solve_triangular(beta * kk * between, identity, upper=False, unitriangular=True) * beta.mT
    columns = solve, v, k * so_far, q * so_far, qk * between, k * between[..., -1, :, None], so_far[..., -1:, :]

    if state is None:
        state = v.new_zeros(stage.active[0], v.shape[1], k.shape[-1], v.shape[-1])
    outputs, ended = [], []
    for step in zip(*(x.split(list(stage.active)) for x in columns), strict=True):
        mix, values, keys, queries, scores, keys_at_end, decay = step
        if len(values) < len(state):
            ended.append(state[len(values) :].clone())
            state = state[: len(values)]
        writes = mix @ (values - keys @ state)
        outputs.append(queries @ state + scores @ writes)
        state = torch.addcmul(keys_at_end.mT @ writes, state, decay)
    out = torch.cat(outputs).to(dtype).transpose(1, 2).flatten(0, 1)
    return gather(out, stage.places), torch.cat([state, *reversed(ended)])
