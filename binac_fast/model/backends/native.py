"""The C++ kernels, on prepacked weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from binac_fast.model.backends.base import Angles, ModelBackend, Pool, Selection
from binac_fast.model.families import Activation
from binac_fast.model.lora import Lora
from binac_kernels import cpu, rotary


class NativeLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.bias = None if bias is None else bias.float()
        # A bf16 checkpoint stays bf16 when packed, so both directions together take one fp32 copy's memory.
        weight = weight if weight.dtype == torch.bfloat16 else weight.float()
        self.packed, self.packed_back = cpu.pack_weight(weight), cpu.pack_weight(weight.T)
        self.reserve(0, 0)

    def reserve(self, rank: int, slots: int) -> None:
        self.loras: dict[int, Lora] = {}
        self.packed_loras: dict[int, cpu.PackedLora] = {}  # slots fill in order

    def load(self, slot: int, lora: Lora) -> None:
        self.loras[slot], self.packed_loras[slot] = lora, cpu.pack_lora(lora.a, lora.b, lora.splits, lora.scale)

    def forward(self, x: Tensor, selection: Selection) -> Tensor:
        if isinstance(selection, Tensor):
            return cpu.linear(
                x, self.packed, self.bias, [self.packed_loras[n] for n in range(len(self.loras))], selection
            )
        return cpu.linear(x, self.packed, self.bias, None if selection is None else self.packed_loras[selection])

    def backward(self, grad: Tensor, x: Tensor, lora: Lora) -> Tensor:
        """Add to the LoRA's fp32 gradients, and return the gradient of x."""
        low = cpu.matmul(x, lora.a.T)  # [T, P·r]
        grad_low = torch.cat([cpu.matmul(grad[:, rows], lora.b[rows]) for rows, _ in lora.parts], dim=1) * lora.scale
        for rows, ranks in lora.parts:
            lora.grad_b[rows].add_(cpu.matmul(low[:, ranks].T, grad[:, rows]).T, alpha=lora.scale)
        lora.grad_a.add_(cpu.matmul(grad_low.T, x))
        return cpu.matmul(grad_low, lora.a, out=cpu.linear(grad, self.packed_back), accumulate=True)


class NativeBackend(ModelBackend):
    @property
    def saved_width(self) -> int:
        spec = self.spec
        q, kv = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        return (6 if spec.family.output_norms else 4) * spec.hidden + 3 * q + 4 * kv + 3 * spec.intermediate

    def linear(self, weight: Tensor, bias: Tensor | None, splits: tuple[int, ...]) -> NativeLinear:
        return NativeLinear(weight, bias)

    def project(self, linear: NativeLinear, x: Tensor, selection: Selection) -> Tensor:
        return _Project.apply(x, linear, selection) if x.requires_grad else linear.forward(x, selection)

    def add_norm(
        self, stream: Tensor, update: Tensor | None, weight: Tensor, update_weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if update is not None:
            stream = stream + (update if update_weight is None else self._norm(update, update_weight))
        return stream, self._norm(stream, weight)

    def qkv(
        self,
        projected: Tensor,
        angles: Angles,
        weights: tuple[Tensor, Tensor] | None,
        store: tuple[Tensor, Tensor, Tensor] | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        spec = self.spec
        q, k, v = projected.unflatten(1, (-1, spec.head_size)).split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        if weights is not None:
            q, k = self._norm(q, weights[0]), self._norm(k, weights[1])
        turn = rotary if projected.requires_grad else cpu.rotary
        q, k = turn(q, *angles), turn(k, *angles)
        if store is not None:
            store[0][store[2]], store[1][store[2]] = k, v
        return q, k, v

    def gate(self, projected: Tensor) -> Tensor:
        return (_Gate.apply if projected.requires_grad else cpu.gated)(projected, self.spec.activation)

    def pool(self, slots: int) -> Pool:
        # numpy's zeros take memory only once they are written to.
        shape = slots, self.spec.kv_heads, self.spec.head_size
        return torch.from_numpy(np.zeros(shape, np.float32)), torch.from_numpy(np.zeros(shape, np.float32))

    def plan(self, table: Tensor, lengths: Tensor) -> Tensor:
        return table.new_empty(0)

    def decode_attention(
        self, q: Tensor, pool: Pool, table: Tensor, lengths: Tensor, plan: Tensor, window: int | None
    ) -> Tensor:
        scale, softcap = self.spec.attention_scale, self.spec.attention_softcap
        return cpu.decode_attention(q, *pool, table, lengths, scale=scale, softcap=softcap, window=window)

    def head(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        return partial(cpu.linear, packed=cpu.pack_weight(weight))

    def sample(self, logits: Tensor, uniform: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        return cpu.sample(logits, uniform, temperatures, self.spec.logit_softcap)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return (_Norm.apply if x.requires_grad else cpu.rms_norm)(x, weight, self.spec.norm_eps, self.norm_offset)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: NativeLinear, slot: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.linear, ctx.lora = linear, linear.loras[slot]
        return linear.forward(x, slot)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.linear.backward(grad, *ctx.saved_tensors, ctx.lora), None, None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.constants = weight, eps, offset
        return cpu.rms_norm(x, weight, eps, offset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return cpu.rms_norm_backward(grad, *ctx.saved_tensors, *ctx.constants), None, None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.activation = activation
        return cpu.gated(gate_up, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        return cpu.gated_backward(grad, gate_up, ctx.activation), None
