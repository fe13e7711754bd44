"""The gate's kernel, for both passes: a program finishes one tile of the gate and the same tile of up."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from binac_kernels.layer.projection import Projection
from binac_kernels.layer.projection_triton import load_tiles, projection_arguments, store, zero_extra

BLOCK_T, BLOCK_N, WARPS = 32, 128, 8


def launch(projection: Projection, activation: str, out: Tensor, grad: Tensor | None) -> None:
    """Write the product to `out`, or with the product's `grad`, the projection's gradient."""
    if not len(out):
        return
    arguments = projection_arguments(projection)
    programs = triton.cdiv(len(out), BLOCK_T) * triton.cdiv(arguments["WIDTH"] // 2, BLOCK_N)
    with torch.cuda.device_of(out):
        gate_kernel[(programs,)](
            **arguments, out_ptr=out, grad_ptr=grad, COLUMNS=out.shape[1], GELU=activation == "gelu_tanh",
            BLOCK_T=BLOCK_T, BLOCK_N=BLOCK_N, num_warps=WARPS, num_stages=1,
        )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["choice_ptr"])
def gate_kernel(
    y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, tokens, out_ptr, grad_ptr,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, SLOTS: tl.constexpr, RANK: tl.constexpr,
    COLUMNS: tl.constexpr, GELU: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = WIDTH // 2
    TILES: tl.constexpr = (HALF + BLOCK_N - 1) // BLOCK_N
    rows = (tl.program_id(0) // TILES).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    columns = tl.program_id(0) % TILES * BLOCK_N + tl.arange(0, BLOCK_N)
    real_rows, real_columns = rows < tokens, columns < HALF
    gate, up = load_tiles(
        y_ptr, low_ptr, b_ptr, choice_ptr, y_stride, rows, real_rows, columns, real_columns, 0, 1,
        HALF, WIDTH, PARTS, SLOTS, RANK,
    )  # fmt: skip

    # Both activations are x · sigmoid(z): z = x for SiLU, and 2·√(2/π)·(x + 0.044715·x³) for GELU.
    share = tl.sigmoid(gate * (1.5957691216057308 + 0.07135481627260025 * gate * gate) if GELU else gate)
    real = real_rows[:, None] & real_columns[None, :]
    out_ptrs = out_ptr + rows[:, None] * COLUMNS + columns[None, :]
    if grad_ptr is None:
        store(out_ptrs, gate * share * up, real)
    else:
        grad = tl.load(grad_ptr + rows[:, None] * HALF + columns[None, :], mask=real, other=0.0).to(tl.float32)
        bend = gate * share * (1 - share)
        if GELU:
            bend *= 1.5957691216057308 + 3 * 0.07135481627260025 * gate * gate
        store(out_ptrs, grad * up * (share + bend), real)
        store(out_ptrs + HALF, grad * gate * share, real)
        if tl.program_id(0) % TILES == 0:
            zero_extra(out_ptr, rows, real_rows, WIDTH, COLUMNS)
