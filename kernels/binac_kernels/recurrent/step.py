"""The recurrent ops for one new token a row. They update the rows' states in place, and a CUDA graph can hold them.

`slots`, int32 or int64 [B], gives each row its own slot in the pool. Idle rows share slot 0, which stays zero.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from binac_kernels.autocast import without_autocast
from binac_kernels.backend import Backend, check_backend, uses_triton
from binac_kernels.checks import shape_of

LARGE_STATE = 1 << 15  # elements: from here on a CPU is faster row by row, as a state then stays in its cache


@torch.no_grad()
def convolve_step(
    x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, slots: Tensor,
    *, silu: bool, backend: Backend = "auto",
) -> Tensor:  # fmt: skip
    """Convolve each channel of x [B, C] and of its row's earlier inputs with `weight` [C, W], and return [B, C].

    `tails` [S, W − 1, C] holds the earlier inputs, the oldest first. It drops those, and takes x.
    """
    check_backend(backend)
    channels, width = weight.shape
    _check_shapes(x=(x, len(slots), channels), **({} if bias is None else {"bias": (bias, channels)}))
    _check_pool("tails", tails, x.dtype, (width - 1, channels), slots)
    if uses_triton(backend, x) and len(x):
        from binac_kernels.recurrent.step_triton import convolve

        return convolve(x, weight, bias, tails, slots, silu)
    window = torch.cat([tails[slots], x[:, None]], 1)
    _write(tails, slots, window[:, 1:])
    out = (window.float() * weight.T).sum(1)
    out = out if bias is None else out + bias
    return (F.silu(out) if silu else out).to(x.dtype)


@torch.no_grad()
def delta_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, slots: Tensor,
    *, gates: tuple[Tensor, Tensor] | None = None, backend: Backend = "auto",
) -> Tensor:  # fmt: skip
    """Apply the gated delta rule to q and k [B, Hk, K] and v [B, Hv, V], and return [B, Hv, V].

    `states` is fp32 [S, Hv, K, V]. The log decay `g` and the step size `beta` are [B, Hv]. With `gates`, they are
    instead the projections from which `delta_gates` computes those two.
    """
    check_backend(backend)
    rows, (key_heads, key_size), (heads, value_size) = len(slots), k.shape[1:], v.shape[1:]
    _check_shapes(
        q=(q, rows, key_heads, key_size), k=(k, rows, key_heads, key_size), v=(v, rows, heads, value_size),
        g=(g, rows, heads), beta=(beta, rows, heads), **{f"gates[{n}]": (x, heads) for n, x in enumerate(gates or ())},
    )  # fmt: skip
    if heads % key_heads:
        raise ValueError(f"v has {heads} heads, which is no multiple of the {key_heads} of q and k")
    _check_pool("states", states, torch.float32, (heads, key_size, value_size), slots)
    if uses_triton(backend, v) and rows:
        from binac_kernels.recurrent.step_triton import apply_delta_rule

        return apply_delta_rule(q, k, v, g, beta, states, slots, *(gates or (None, None)))
    g, beta = delta_gates(g, beta.float(), *gates) if gates else (g, beta)
    both = torch.stack([q, k], 2).float()
    both *= (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = both.repeat_interleave(heads // key_heads, 1).split(1, 2)  # each [B, Hv, 1, K]
    inputs = key_size**-0.5 * q, k, v[:, :, None], g.float().exp()[..., None, None], beta[..., None, None]
    with without_autocast(v):
        if states.is_cpu and rows and states[0].numel() >= LARGE_STATE:
            each = zip(slots.tolist(), *inputs, strict=True)
            out = torch.stack([_advance(states[slot] if slot else states[0].clone(), *row) for slot, *row in each])
        else:
            out = _advance(state := states.index_select(0, slots), *inputs)
            _write(states, slots, state)
    return out[:, :, 0].to(v.dtype)


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """Update the state in place, and return what q reads of it."""
    state.mul_(decay)
    return q @ state.addcmul_(k.mT, beta * (v - k @ state))


def delta_gates(a: Tensor, b: Tensor, rate: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log decay and the step size from their projections [T, Hv]. `rate` ≤ 0 and `bias` are fp32 [Hv]."""
    return rate * F.softplus(a + bias), b.sigmoid()


def _write(pool: Tensor, slots: Tensor, rows: Tensor) -> None:
    pool.index_copy_(0, slots.long(), rows)
    pool[0].zero_()


def _check_shapes(**given: tuple[Tensor, *tuple[int, ...]]) -> None:
    for name, (tensor, *shape) in given.items():
        if list(tensor.shape) != shape:
            raise ValueError(f"{name} must be {shape}, not {shape_of(tensor)}")


def _check_pool(name: str, pool: Tensor, dtype: torch.dtype, state: tuple[int, ...], slots: Tensor) -> None:
    if pool.shape[1:] != state or pool.dtype != dtype or not pool.is_contiguous():
        sizes = ", ".join(map(str, state))
        raise ValueError(f"{name} must be contiguous {dtype} [S, {sizes}], not {pool.dtype} {shape_of(pool)}")
    if slots.ndim != 1 or slots.dtype not in (torch.int32, torch.int64) or slots.device != pool.device:
        raise ValueError(f"slots must be int32 or int64 [B] on {pool.device}, not {slots.dtype} {shape_of(slots)}")
