"""A causal depthwise convolution on a forest: each node reads itself and its nearest ancestors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from binac_kernels.backend import Backend, check_backend, uses_triton
from binac_kernels.checks import check_kind, shape_of
from binac_kernels.recurrent.layout import RecurrentLayout
from binac_kernels.recurrent.pools import check_pool, check_rows, gather


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    layout: RecurrentLayout,
    tails: Tensor | None = None,
    *,
    silu: bool,
    backend: Backend = "auto",
) -> Tensor:
    """Convolve the live nodes' `x` [T, C] with `weight` [C, W], whose last column multiplies the node itself.

    `tails` [slots, W - 1, C] holds the last inputs of earlier sequences, the oldest first. The layout's sources are
    read from it, and its targets are written. The Triton kernel serves only a frozen weight and bias.
    """
    check_backend(backend)
    check_rows(layout, x=x)
    check_kind("a tensor", weight=weight)
    check_kind("a tensor or None", bias=bias)
    width, channels = layout.width, x.shape[-1]
    if x.ndim != 2 or weight.shape != (channels, width) or (bias is not None and bias.shape != (channels,)):
        raise ValueError(f"x must be [T, C], weight [C, {width}] and bias [C], not {shape_of(x)}, {shape_of(weight)}")
    check_pool("tails", tails, layout, (width - 1, channels), x.dtype)
    if not len(x):
        return x.clone()
    before = x.new_zeros(len(layout.roots), width - 1, channels) if tails is None else tails[layout.roots]
    inputs = torch.cat([x, before.flatten(0, 1)])
    if tails is not None and len(layout.targets):
        tails.index_copy_(0, layout.targets, inputs[layout.tails])

    trains_filters = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (weight, bias))
    if uses_triton(backend, x) and not trains_filters:
        from binac_kernels.recurrent.convolution_triton import Convolution

        return Convolution.apply(inputs, weight, bias, layout.line, layout.windows, silu)
    line, taps = gather(inputs, layout.line).float(), weight.T.float().contiguous()
    length = len(line) - width + 1
    out = line[:length] * taps[0] if bias is None else torch.addcmul(bias.float(), line[:length], taps[0])
    for tap in range(1, width):
        out.addcmul_(line[tap : tap + length], taps[tap])
    out = gather(out.to(x.dtype), layout.windows)
    return F.silu(out) if silu else out
