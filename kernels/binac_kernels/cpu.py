"""The decoder's ops for CPU tensors, in C++ with AVX-512 or AVX2 where the CPU has them.

Activations are fp32 or bf16, of any strides, and never overwritten. Sums are fp32, and a result has the dtype of the
first argument unless it says otherwise. Nothing here records autograd history. The ops run on
`torch.get_num_threads()` threads; a row's result depends neither on that number nor on the other rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import binac_kernels._native as native
from binac_kernels._native import PackedLayer as PackedLayer
from binac_kernels._native import PackedLora as PackedLora
from binac_kernels._native import PackedWeight as PackedWeight


def instruction_sets() -> list[str]:
    """Those of `avx512_bf16`, `avx512`, `avx2` and `portable` that this CPU runs. The first is the default."""
    return native.instruction_sets()


def use_instruction_set(name: str) -> None:
    """Switch the whole process, to test or time another CPU's path. Packed weights keep the set they were made for."""
    native.use_instruction_set(name)


def has_bfloat16() -> bool:
    """Whether the instruction set in use multiplies bf16 numbers directly. The others widen them to fp32 first."""
    return native.has_bfloat16()


def pack_weight(weight: Tensor) -> PackedWeight:
    """A copy of an fp32 or bf16 weight [N, K] for `linear`, stored in bf16 where that is exact."""
    return native.pack_weight(weight)


def pack_lora(
    a: Tensor, b: Tensor, splits: Sequence[int], scale: float, dtype: torch.dtype = torch.float32
) -> PackedLora:
    """A copy of the adapters of P stacked projections whose output sizes are `splits`; a is [P·r, K] and b [N, r].

    Part p of the output gains `scale * (x @ a[p*r : (p+1)*r].T) @ b[part p].T`. The factors are fp32, and are
    rounded to `dtype`, which must be bf16 for bf16 activations.
    """
    return native.pack_lora(a, b, splits, scale, dtype)


def linear(
    x: Tensor,
    packed: PackedWeight,
    bias: Tensor | None = None,
    lora: PackedLora | Sequence[PackedLora] | None = None,
    choices: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """x [M, K] @ weight.T, plus the fp32 bias [N] and the adapters' term → [M, N], in `dtype` if it is given.

    With int32 `choices` [M], row m has `lora[choices[m]]`, or none for -1. Runs of equal choices are fastest.
    """
    loras = [] if lora is None else [lora] if isinstance(lora, PackedLora) else lora
    return native.linear(x, packed, bias, loras, choices, dtype, False)[0]


def linear_and_low(x: Tensor, packed: PackedWeight, bias: Tensor | None, lora: PackedLora) -> tuple[Tensor, Tensor]:
    """`linear`, and the low-rank product x @ a.T [M, P·r], which the adapters' gradients need."""
    return native.linear(x, packed, bias, [lora], None, None, True)


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None, accumulate: bool = False) -> Tensor:
    """a [M, K] @ b [K, N], written or added to the fp32 `out`, whose rows or columns must be contiguous."""
    return native.matmul(a, b, out, accumulate)


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    softcap: float | None = None,
    window: int | None = None,
    table_rows: Tensor | None = None,
) -> Tensor:
    """One query a row, q [B, Hq, D], over caches [slots, Hkv, D] → [B, Hq, D].

    Row b sees its positions p < lengths[b], or the last `window` of them, in the slots table[b, p]; both are int32.
    A row of length 0 gives zeros. Rows that share a prefix are fastest when adjacent. With int32
    `table_rows` [B], row b reads table[table_rows[b]] instead, so that all the tokens of a sequence can share one.
    """
    return native.decode_attention(q, k_cache, v_cache, table, lengths, table_rows, scale, softcap, window)


def sample(
    logits: Tensor, uniform: Tensor, temperature: float | Tensor, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Invert each row's cumulative distribution at `uniform` [B] → tokens (int64) and their log-probs.

    Everything is fp32. The softcap comes before the temperature, which is one number or one for each row. Temperature 0
    is greedy, with log-probs at temperature 1. A row that holds a NaN gives a valid token and a NaN log-prob.
    """
    return native.sample(logits, uniform, temperature, softcap)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the halves of x [T, heads, D] by cos and sin [T, D/2]. With −sin, it is its own gradient."""
    return native.rotary(x, cos, sin)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """x · rsqrt(mean(x²) + eps) · (offset + weight) over the last dimension."""
    return native.rms_norm(x, weight, eps, offset)


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """The gradient of `rms_norm` with respect to x."""
    return native.rms_norm_backward(grad, x, weight, eps, offset)


def add_norm(stream: Tensor, update: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """The fp32 `stream` [T, H] plus `update`, and that total's `rms_norm` in the dtype of `update`."""
    return native.add_norm(stream, update, weight, eps, offset)


def add_norm_backward(
    grad_total: Tensor, grad: Tensor, total: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """From the gradients of `add_norm`'s two results, those of `stream` and `update`. In fp32 they are one tensor."""
    return native.add_norm_backward(grad_total, grad, total, weight, eps, offset)


def gated(gate_up: Tensor, kind: str) -> Tensor:
    """activation(gate) · up for gate_up [..., 2·I] → [..., I]. `kind` is `silu` or `gelu_tanh`."""
    return native.gated(gate_up, kind)


def gated_backward(grad: Tensor, gate_up: Tensor, kind: str) -> Tensor:
    """The gradient of `gated` with respect to gate_up."""
    return native.gated_backward(grad, gate_up, kind)


def pack_layer(
    weights: Sequence[PackedWeight],
    biases: Sequence[Tensor | None],
    qk_norms: tuple[Tensor, Tensor] | None,
    attention_norms: tuple[Tensor, Tensor | None],
    mlp_norms: tuple[Tensor, Tensor | None],
    *,
    heads: int,
    kv_heads: int,
    kind: str,
    eps: float,
    offset: float,
    scale: float,
    softcap: float | None = None,
    window: int | None = None,
) -> PackedLayer:
    """A layer for `decode_layers`, from its four projections: QKV, output, gate and up, down. Nothing is copied.

    `attention_norms` and `mlp_norms` are the weights of the norm that follows that block's residual sum, and of the one
    that its update may get first. So a layer ends with the norm that the next begins with.
    """
    norms = *(qk_norms or (None, None)), *attention_norms, *mlp_norms
    return native.pack_layer(weights, tuple(biases), norms, heads, kv_heads, kind, eps, offset, scale, softcap, window)


def decode_layers(
    layers: Sequence[PackedLayer],
    loras: Sequence[Sequence[Sequence[PackedLora]]],
    choices: Tensor,
    stream: Tensor,
    x: Tensor,
    angles: Sequence[tuple[Tensor, Tensor]],
    pools: Sequence[tuple[Tensor, Tensor]],
    slots: Tensor,
    table: Tensor,
    lengths: Tensor,
) -> Tensor:
    """One token a row through all layers, from the fp32 residual `stream` [B, H] and its norm `x` to the last norm.

    Each layer has its projections' lists of adapters, (cos, sin), and (k_cache, v_cache) in x's dtype, to which row b
    writes at the int32 slots[b]. `choices` is as in `linear`, and `table` and `lengths` are as in `decode_attention`.
    """
    return native.decode_layers(layers, loras, choices, stream, x, angles, pools, slots, table, lengths)
