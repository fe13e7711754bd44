"""The kernel of `convolve`. It sums weighted rows that an index table names, which serves the backward pass too."""

# mypy: allow-untyped-defs

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from binac_kernels.layer.projection_triton import store

BLOCK_T, BLOCK_C, WARPS = 16, 128, 4


class Convolution(torch.autograd.Function):
    """Row t of the result reads the rows `line[windows[t] :][:W]` of `inputs`. The weight and the bias are frozen."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, line: Tensor, windows: Tensor, silu: bool
    ) -> Tensor:
        ctx.save_for_backward(inputs if silu else None, weight, bias, line, windows)
        ctx.rows = len(inputs)
        return _launch(inputs, weight, bias, line, windows, silu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, bias, line, windows = ctx.saved_tensors
        if inputs is not None:
            grad = _launch(inputs, weight, bias, line, windows, True, grad.contiguous())
        # An entry of the line gets its gradient from the windows that start at it or shortly before it.
        starters = torch.full_like(line, -1).index_copy_(0, windows, torch.arange(len(windows), device=line.device))
        along = _launch(grad, weight.flip(1), None, F.pad(starters, (weight.shape[1] - 1, 0), value=-1), None, False)
        return torch.ops.aten.embedding_dense_backward(along, line, ctx.rows, -1, False), *[None] * 5


def _launch(
    rows: Tensor, weight: Tensor, bias: Tensor | None, line: Tensor, windows: Tensor | None, silu: bool,
    grad: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Without `windows`, one starts at every entry of the line. With `grad`, return the gradient before the SiLU."""
    channels, taps = weight.shape
    out = rows.new_empty(len(line) - taps + 1 if windows is None else len(windows), channels)
    with torch.cuda.device_of(rows):
        convolution_kernel[(triton.cdiv(len(out), BLOCK_T), triton.cdiv(channels, BLOCK_C))](
            rows.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous(), line, windows, grad,
            out, len(out), CHANNELS=channels, TAPS=taps, SILU=silu, BLOCK_T=BLOCK_T, BLOCK_C=BLOCK_C,
            num_warps=WARPS, num_stages=1,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def convolution_kernel(
    rows_ptr, weight_ptr, bias_ptr, line_ptr, windows_ptr, grad_ptr, out_ptr, tokens,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """An entry of the line that is negative stands for a row of zeros."""
    rows = (tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T))[:, None]
    channels = (tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    real_rows, real_channels = rows < tokens, channels < CHANNELS
    starts = rows if windows_ptr is None else tl.load(windows_ptr + rows, mask=real_rows, other=0)
    y = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for tap in tl.static_range(TAPS):
        read = tl.load(line_ptr + starts + tap, mask=real_rows, other=-1)
        x = tl.load(rows_ptr + read * CHANNELS + channels, mask=(read >= 0) & real_channels, other=0.0)
        y += x.to(tl.float32) * tl.load(weight_ptr + channels * TAPS + tap, mask=real_channels, other=0.0).to(
            tl.float32
        )
    if bias_ptr is not None:
        y += tl.load(bias_ptr + channels, mask=real_channels, other=0.0).to(tl.float32)
    places, real = rows * CHANNELS + channels, real_rows & real_channels
    if grad_ptr is not None:
        share = tl.sigmoid(y)
        y = tl.load(grad_ptr + places, mask=real, other=0.0).to(tl.float32) * share * (1 + y * (1 - share))
    elif SILU:
        y *= tl.sigmoid(y)
    store(out_ptr + places, y, real)
