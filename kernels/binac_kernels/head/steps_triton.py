"""The two steps of the sweep as Triton kernels, one program a row. `steps_torch` says what each does."""

# mypy: allow-untyped-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from binac_kernels.head import layout
from binac_kernels.head.math_triton import expm1, log_sigmoid, tanh
from binac_kernels.head.objective import Objective, Policy

IGNORE = tl.constexpr(layout.IGNORE)
ABSENT = tl.constexpr(layout.ABSENT)
MAX_LOG_RATIO = tl.constexpr(layout.MAX_LOG_RATIO)

BLOCK_H = 1024
ABSORB_WARPS = 8
FINISH_WARPS = 4
# Neither the number of tokens, nor the row at which a tile begins, nor the objective causes a new compilation.
UNSPECIALIZED = ["softmax_stride", "table_stride", "cispo", "has_old", "has_ref"]
UNSPECIALIZED += ["targets_ptr", "signals_ptr", "scores_ptr"]


@triton.jit(do_not_specialize=UNSPECIALIZED)
def absorb_kernel(
    logits_ptr, columns_ptr, softmax_ptr, mix_ptr, total_ptr,
    softmax_stride, width, hidden_size, scale, softcap,
    BLOCK_V: tl.constexpr, BLOCK_H: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    state_ptr = softmax_ptr + row  # the fields of layout.Softmax, `stride` apart
    stride = softmax_stride.to(tl.int64)
    column = tl.load(columns_ptr + row)
    if (column >= 0) & (column < width):
        target = tl.load(logits_ptr + row * width + column)
        if softcap is not None:
            target = tanh(target / softcap)
            tl.store(state_ptr + 4 * stride, 1 - target * target)
        tl.store(state_ptr + 3 * stride, target * scale)

    # The whole row of the tile sits in registers, so the logits are read once.
    offsets = tl.arange(0, BLOCK_V)
    mask = offsets < width
    z = tl.load(logits_ptr + row * width + offsets, mask=mask, other=0.0)
    if softcap is not None:
        z = tanh(z / softcap)
        slope = 1 - z * z
    z = tl.where(mask & (offsets != column.to(tl.int32)), z * scale, ABSENT)
    old_peak = tl.load(state_ptr)
    peak = tl.maximum(old_peak, tl.max(z))
    z -= peak
    powers = tl.exp(z)
    tile_mass, tile_moment = tl.sum(powers), tl.sum(powers * z)
    if mix_ptr is not None:
        if softcap is not None:
            powers *= slope
        tl.store(mix_ptr + row * width + offsets, powers.to(mix_ptr.dtype.element_ty), mask=mask)

    decay = tl.exp(old_peak - peak)
    old_mass = tl.load(state_ptr + stride)
    old_moment = tl.load(state_ptr + 2 * stride)
    tl.debug_barrier()  # every warp has read the old state before one overwrites it
    tl.store(state_ptr, peak)
    tl.store(state_ptr + stride, old_mass * decay + tile_mass)
    tl.store(state_ptr + 2 * stride, (old_moment + old_mass * (old_peak - peak)) * decay + tile_moment)
    if total_ptr is not None:  # noqa: SIM102  (only the outer test is decided at compile time)
        if peak > old_peak:
            for start in range(0, hidden_size, BLOCK_H):
                dims = start + tl.arange(0, BLOCK_H)
                ptrs = total_ptr + row * hidden_size + dims
                tl.store(ptrs, tl.load(ptrs, mask=dims < hidden_size) * decay, mask=dims < hidden_size)


@triton.jit
def _policy_terms(logp, signals_ptr, stride, utility_weight, low, high, beta, log_shaping, cispo, has_old, has_ref):
    """`objective.policy_terms` for one row, whose fields of layout.Signals are `stride` apart."""
    old_logp = tl.load(signals_ptr)
    reward = tl.load(signals_ptr + stride)
    utility = tl.load(signals_ptr + 2 * stride)
    baseline = tl.load(signals_ptr + 3 * stride)
    ref_logp = tl.load(signals_ptr + 5 * stride)
    shaped = tl.load(signals_ptr + 6 * stride) != 0

    # Bounds are taken with `where`: `minimum` would hide a NaN.
    advantage = reward + utility_weight * utility - baseline
    log_ratio = logp - tl.where(has_old != 0, old_logp, logp)
    ratio = tl.exp(tl.where(log_ratio > MAX_LOG_RATIO, MAX_LOG_RATIO, log_ratio))
    above = (ratio > high) & (advantage > 0)
    if shaped:
        clipped = above & ~shaped
        gain = tl.exp(log_sigmoid(log_ratio - log_shaping))
        gain_slope = gain * tl.exp(log_sigmoid(log_shaping - log_ratio))
    elif cispo != 0:
        clipped = above
        gain_slope = tl.where(ratio > high, high, ratio)
        gain = gain_slope * logp
    else:
        clipped = above | ((ratio < low) & (advantage < 0))
        gain = tl.where(clipped, tl.where(above, high, low), ratio)
        gain_slope = tl.where(clipped | (log_ratio > MAX_LOG_RATIO), 0.0, ratio)

    gap = tl.where(has_ref != 0, ref_logp - logp, 0.0)
    bounded = tl.where(gap > MAX_LOG_RATIO, MAX_LOG_RATIO, gap)
    kl = expm1(bounded) - bounded
    kl_slope = tl.where(gap > MAX_LOG_RATIO, 0.0, -expm1(bounded))
    return (beta * kl - advantage * gain, beta * kl_slope - advantage * gain_slope, kl, clipped.to(tl.float32))


@triton.jit(do_not_specialize=UNSPECIALIZED)
def finish_kernel(
    softmax_ptr, targets_ptr, weight_ptr, signals_ptr, scores_ptr, total_ptr,
    softmax_stride, table_stride, weight_stride_v, weight_stride_h, hidden_size, temperature,
    utility_weight, low, high, beta, log_shaping, cispo, has_old, has_ref,
    BLOCK_H: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    state_ptr = softmax_ptr + row
    state_stride = softmax_stride.to(tl.int64)
    stride = table_stride.to(tl.int64)
    target = tl.load(targets_ptr + row)
    peak = tl.load(state_ptr)
    mass = tl.load(state_ptr + state_stride)
    moment = tl.load(state_ptr + 2 * state_stride)
    target_slope = tl.load(state_ptr + 4 * state_stride)

    log_mass = tl.log(mass)
    odds = tl.load(state_ptr + 3 * state_stride) - peak - log_mass
    logp = log_sigmoid(odds)
    logq = log_sigmoid(-odds)
    entropy = tl.exp(logq) * (log_mass - moment / mass - logq) - tl.exp(logp) * logp

    if signals_ptr is None:
        value, slope, kl, clipped = logp, 1.0, 0.0, 0.0
    else:
        value, slope, kl, clipped = _policy_terms(
            logp, signals_ptr + row, stride, utility_weight, low, high, beta, log_shaping, cispo, has_old, has_ref
        )
        row_weight = tl.load(signals_ptr + row + 4 * stride)
        value = tl.where(row_weight == 0, 0.0, row_weight * value)
        slope = tl.where(row_weight == 0, 0.0, row_weight * slope)
    live = target != IGNORE
    pull = tl.where(live & (slope != 0), slope * tl.exp(logq) / temperature, 0.0)

    results = (value, logp, entropy, kl, clipped, peak + log_mass, target_slope, pull)  # layout.Scores
    for field in tl.static_range(8):
        tl.store(scores_ptr + field * stride + row, tl.where(live, results[field], 0.0))

    if total_ptr is not None:
        for start in range(0, hidden_size, BLOCK_H):
            dims = start + tl.arange(0, BLOCK_H)
            mask = dims < hidden_size
            own_ptrs = weight_ptr + tl.maximum(target, 0) * weight_stride_v + dims.to(tl.int64) * weight_stride_h
            own = tl.load(own_ptrs, mask=mask, other=0.0).to(tl.float32)
            ptrs = total_ptr + row * hidden_size + dims
            gradient = pull * (target_slope * own - tl.load(ptrs, mask=mask, other=0.0) / mass)
            tl.store(ptrs, tl.where(pull == 0, 0.0, gradient), mask=mask)


def absorb(
    logits: Tensor,
    columns: Tensor,
    softmax: Tensor,
    mix: Tensor | None,
    total: Tensor | None,
    temperature: float,
    softcap: float | None,
) -> None:
    rows, width = logits.shape
    hidden_size = 0 if total is None else total.shape[1]
    with torch.cuda.device_of(logits):
        absorb_kernel[(rows,)](
            logits, columns, softmax, mix, total,
            softmax.stride(0), width, hidden_size, (softcap or 1.0) / temperature, softcap,
            BLOCK_V=layout.MAX_TILE_WIDTH, BLOCK_H=BLOCK_H, num_warps=ABSORB_WARPS,
        )  # fmt: skip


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
    objective, has_old, has_ref = policy or Policy(Objective(), False, False)
    cispo = objective.kind == "cispo"
    high = objective.epsilon_high if cispo else 1 + objective.epsilon_high
    numbers = temperature, objective.utility_weight, 1 - objective.epsilon, high, objective.beta
    with torch.cuda.device_of(scores):
        finish_kernel[(len(targets),)](
            softmax, targets, weight, signals, scores, total,
            softmax.stride(0), scores.stride(0), *weight.stride(), weight.shape[1],
            *map(float, numbers), math.log(objective.shaping), int(cispo), int(has_old), int(has_ref),
            BLOCK_H=BLOCK_H, num_warps=FINISH_WARPS,
        )  # fmt: skip
