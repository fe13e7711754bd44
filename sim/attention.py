"""torch's flash attention for sequences of unequal lengths, which only CUDA has, from its documented mask."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sim.state import DeviceError


def forward(q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    out, lse = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    for queries, keys, scores in _sequences(q, k, args, options):
        out[queries] = (scores.softmax(2) @ _heads_first(v[keys], q)).transpose(0, 1)
        lse[:, queries] = scores.logsumexp(2)
    return out, lse, *(torch.empty(0) for _ in range(3))


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, ...]:
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    for queries, keys, scores in _sequences(q, k, args, options):
        weights, pull = scores.softmax(2), _heads_first(d_out[queries], q)
        d_weights = pull @ _heads_first(v[keys], q).mT
        d_scores = _scale(q, options) * weights * (d_weights - (d_weights * weights).sum(2, keepdim=True))
        dq[queries] = (d_scores @ _heads_first(k[keys], q)).transpose(0, 1)
        for target, each in (dk, d_scores.mT @ _heads_first(q[queries], q)), (dv, weights.mT @ pull):
            target[keys] = each.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
    return dq, dk, dv


def _sequences(
    q: Tensor, k: Tensor, args: Sequence[Any], options: dict[str, Any]
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each one's queries, keys and masked scores [H, Q, K]. Its last query lines up with its last key."""
    if q.dtype not in (torch.bfloat16, torch.float16) or q.shape[2] > 256:
        raise DeviceError(f"FlashAttention takes half precision and heads of up to 256, not {q.dtype} and {q.shape[2]}")
    query_bounds, key_bounds, most_queries, most_keys, _, causal = args[:6]
    if query_bounds.diff().max() > most_queries or key_bounds.diff().max() > most_keys:
        raise DeviceError("a sequence is longer than FlashAttention was told")
    left, right = options.get("window_size_left", -1), 0 if causal else options.get("window_size_right", -1)
    for index in range(len(query_bounds) - 1):
        queries, keys = (slice(*bounds[index : index + 2].tolist()) for bounds in (query_bounds, key_bounds))
        scores = _scale(q, options) * _heads_first(q[queries], q) @ _heads_first(k[keys], q).mT
        behind = torch.arange(-scores.shape[1], 0)[:, None] - torch.arange(-scores.shape[2], 0)
        unseen = ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))
        yield queries, keys, scores.masked_fill(unseen, -torch.inf)


def _heads_first(x: Tensor, q: Tensor) -> Tensor:
    return x.float().transpose(0, 1).repeat_interleave(q.shape[1] // x.shape[1], 0)


def _scale(q: Tensor, options: dict[str, Any]) -> float:
    return options.get("scale") or q.shape[2] ** -0.5
