"""Attention sinks. A sink is one more score in each softmax of its head, and its value is zero."""

import torch
from torch import Tensor

from binac_kernels.checks import check_kind, shape_of


def check_sinks(q: Tensor, sinks: Tensor | None) -> None:
    check_kind("a tensor or None", sinks=sinks)
    if sinks is not None and (sinks.shape != q.shape[1:2] or sinks.device != q.device):
        raise ValueError(f"sinks must be {shape_of(q)[1:2]} on {q.device}, not {shape_of(sinks)} on {sinks.device}")


def drained(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Return the output with sinks [Hq], from the output [T, Hq, D] and the natural log-sum-exp [T, Hq] without."""
    return (out * torch.sigmoid(lse - sinks)[..., None]).to(out.dtype)


def sink_gradient(d_out: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Return the gradient of the sinks, from the output and the natural log-sum-exp that include them."""
    along = (d_out.to(lse.dtype) * out).sum(-1)
    return -((sinks - lse).exp() * along).sum(0).to(sinks.dtype)
