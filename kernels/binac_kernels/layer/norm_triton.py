"""The kernels of `add_norm`. A program holds a few whole rows in registers, so each is read once."""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from binac_kernels.layer.projection import Projection
from binac_kernels.layer.projection_triton import dense_rows, load_whole_rows, projection_arguments, store, zero_extra

ELEMENTS = 8192  # a program: its rows share one read of B


def forward(
    residual: Tensor, update: Projection | None, total: Tensor, normed: Tensor,
    weight: Tensor, update_weight: Tensor | None, eps: float, offset: float,
) -> None:  # fmt: skip
    residual = dense_rows(residual)
    _launch(
        add_norm_kernel, normed, update, weight, update_weight, eps, offset,
        residual_ptr=residual, residual_stride=residual.stride(0),
        total_ptr=None if update is None else total, normed_ptr=normed,
    )  # fmt: skip


def backward(
    d_total: Tensor | None, d_normed: Tensor, total: Tensor, update: Projection | None, d_sum: Tensor, d_values: Tensor,
    weight: Tensor, update_weight: Tensor | None, eps: float, offset: float,
) -> None:  # fmt: skip
    d_total = None if d_total is None else dense_rows(d_total)
    _launch(
        add_norm_backward_kernel, total, update, weight, update_weight, eps, offset,
        d_total_ptr=d_total, d_total_stride=None if d_total is None else d_total.stride(0),
        d_normed_ptr=d_normed.contiguous(), total_ptr=total.contiguous(),
        d_sum_ptr=d_sum, SUM_COLUMNS=d_sum.shape[1],
        d_values_ptr=None if update is None else d_values, COLUMNS=d_values.shape[-1],
    )  # fmt: skip


def _launch(
    kernel: Any, rows: Tensor, update: Projection | None,
    weight: Tensor, update_weight: Tensor | None, eps: float, offset: float, **arguments: Any,
) -> None:  # fmt: skip
    tokens, size = rows.shape
    if not tokens:
        return
    shared = projection_arguments(update or Projection(rows, (size,)))
    del shared["PARTS"]
    if update is None:
        shared |= {"y_ptr": None, "y_stride": None}
    width, mixed = triton.next_power_of_2(size), shared["choice_ptr"] is not None
    height = 1 if mixed else min(max(ELEMENTS // width, 1), 32)
    # With 64 registers two blocks share an SM. Large tiles need more, as does a decode row to load all of B at once.
    large = height * width * rows.element_size() > 2 * ELEMENTS
    per_warp, registers = (256, 128) if mixed or large else (512, 64)
    with torch.cuda.device_of(rows):
        kernel[(triton.cdiv(tokens, height),)](
            **shared, **arguments, weight_ptr=weight.contiguous(),
            update_weight_ptr=None if update_weight is None else update_weight.contiguous(),
            eps=float(eps), offset=float(offset), BLOCK_T=height, BLOCK_H=width,
            num_warps=min(max(height * width // per_warp, 4), 16), num_stages=1, maxnreg=registers,
        )  # fmt: skip


@triton.jit
def load_gain(weight_ptr, columns, real_columns, offset):
    return (offset + tl.load(weight_ptr + columns, mask=real_columns, other=0.0).to(tl.float32))[None, :]


@triton.jit
def inverse_rms(squares, eps, SIZE: tl.constexpr):
    return tl.rsqrt(tl.sum(squares, 1) / SIZE + eps)[:, None]


@triton.jit
def _norm_backward(pull, x, eps, SIZE: tl.constexpr):
    """`pull` is the output's gradient times the gain."""
    scale = inverse_rms(x * x, eps, SIZE)
    unit = x * scale
    return scale * (pull - unit * (tl.sum(pull * unit, 1) / SIZE)[:, None])


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["choice_ptr"])
def add_norm_kernel(
    y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, tokens,
    residual_ptr, residual_stride, total_ptr, normed_ptr, weight_ptr, update_weight_ptr, eps, offset,
    WIDTH: tl.constexpr, SLOTS: tl.constexpr, RANK: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_H: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_H)
    real = (rows < tokens)[:, None] & (columns < WIDTH)[None, :]
    places = rows[:, None] * WIDTH + columns[None, :]
    x = tl.load(residual_ptr + rows[:, None] * residual_stride + columns[None, :], mask=real, other=0.0)
    weight = tl.load(weight_ptr + columns[None, :], mask=columns[None, :] < WIDTH, other=0.0)
    if update_weight_ptr is not None:
        update_weight = tl.load(update_weight_ptr + columns[None, :], mask=columns[None, :] < WIDTH, other=0.0)
    if y_ptr is not None:
        y = load_whole_rows(
            y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, rows, rows < tokens, columns, WIDTH, SLOTS, RANK
        )
        if update_weight_ptr is not None:
            y *= inverse_rms(y * y, eps, WIDTH) * (offset + update_weight.to(tl.float32))
        x = (x.to(tl.float32) + y).to(x.dtype)  # the norm is that of the sum as it is stored
        store(total_ptr + places, x, real)
    x = x.to(tl.float32)
    store(normed_ptr + places, x * inverse_rms(x * x, eps, WIDTH) * (offset + weight.to(tl.float32)), real)


@triton.jit(do_not_specialize=["tokens"])
def add_norm_backward_kernel(
    y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, tokens,
    d_total_ptr, d_total_stride, d_normed_ptr, total_ptr, d_sum_ptr, d_values_ptr,
    weight_ptr, update_weight_ptr, eps, offset,
    WIDTH: tl.constexpr, SLOTS: tl.constexpr, RANK: tl.constexpr, SUM_COLUMNS: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_H: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_H)
    real = (rows < tokens)[:, None] & (columns < WIDTH)[None, :]
    places = rows[:, None] * WIDTH + columns[None, :]
    pull = tl.load(d_normed_ptr + places, mask=real, other=0.0).to(tl.float32)
    pull *= load_gain(weight_ptr, columns, columns < WIDTH, offset)
    grad = _norm_backward(pull, tl.load(total_ptr + places, mask=real, other=0.0).to(tl.float32), eps, WIDTH)
    if d_total_ptr is not None:
        d_total_ptrs = d_total_ptr + rows[:, None] * d_total_stride + columns[None, :]
        grad += tl.load(d_total_ptrs, mask=real, other=0.0).to(tl.float32)
    store(d_sum_ptr + rows[:, None] * SUM_COLUMNS + columns[None, :], grad, real)
    zero_extra(d_sum_ptr, rows, rows < tokens, WIDTH, SUM_COLUMNS)
    if y_ptr is not None:
        y = load_whole_rows(
            y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, rows, rows < tokens, columns, WIDTH, SLOTS, RANK
        )
        pull = grad * load_gain(update_weight_ptr, columns, columns < WIDTH, offset)
        store(d_values_ptr + rows[:, None] * COLUMNS + columns[None, :], _norm_backward(pull, y, eps, WIDTH), real)
        zero_extra(d_values_ptr, rows, rows < tokens, WIDTH, COLUMNS)
