"""All that the packed decoder knows of an architecture."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from binac_fast.errors import UserError

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, eq=False)
class Rope:
    """The ops turn element i of a head with element i + D/2. A pair of frequency 0 and gain 1 stays as it is."""

    frequencies: Tensor  # [D/2] fp32
    gains: Tensor | None = None  # [D/2] fp32, of the cosines and sines

    def to(self, device: torch.device) -> "Rope":
        return Rope(self.frequencies.to(device), None if self.gains is None else self.gains.to(device))

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        turns = positions[:, None] * self.frequencies
        cos, sin = turns.cos(), turns.sin()
        return (cos, sin) if self.gains is None else (cos * self.gains, sin * self.gains)


@dataclass(frozen=True, eq=False)
class Packing:
    """Projections that read the same input and run as one GEMM."""

    inputs: int
    outputs: dict[str, int]  # by the module's name in a transformers layer
    order: Tensor | None = None  # for each row of ours, the row of transformers' weight and of LoRA's B, if they differ


@dataclass(frozen=True, eq=False)
class ModelSpec:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int  # RoPE turns this many of a head's first elements
    max_positions: int
    activation: Activation
    norm_eps: float
    attention_scale: float
    attention_softcap: float | None
    logit_softcap: float | None
    logit_divisor: float
    tied: bool
    windows: tuple[int | None, ...]  # one for each layer; None is full attention
    ropes: tuple[Rope, ...]  # one for each layer; layers of one type share the object
    long_rope: bool = False  # beyond `max_positions` every token's RoPE would change, so no prefix could be shared
    norm_offset: float = 0.0  # a norm scales by this plus its weight
    qk_norm: bool = False
    output_norms: bool = False  # a norm after attention and after the MLP as well as before
    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False  # to the activations' dtype
    fused_modules: bool = False  # transformers has one qkv_proj and one gate_up_proj, so each has one LoRA
    tower: str | None = None  # the text model's module, in a model that has others beside it

    @property
    def layers(self) -> int:
        return len(self.windows)

    @cached_property
    def packings(self) -> dict[str, Packing]:
        q, kv, wide = self.heads * self.head_size, self.kv_heads * self.head_size, self.intermediate
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        gate_up = {"mlp.gate_proj": wide, "mlp.up_proj": wide}
        if self.fused_modules:
            qkv, gate_up = {"self_attn.qkv_proj": q + 2 * kv}, {"mlp.gate_up_proj": 2 * wide}
        return {
            "qkv": Packing(self.hidden, qkv, self._qkv_order()),
            "out": Packing(q, {"self_attn.o_proj": self.hidden}),
            "gate_up": Packing(self.hidden, gate_up),
            "down": Packing(wide, {"mlp.down_proj": self.hidden}),
        }

    def module_name(self, layer: int, module: str) -> str:
        """A projection's full name in transformers."""
        return f"{self.tower or 'model'}.layers.{layer}.{module}"

    def require_same_rope(self, tokens: int) -> None:
        if self.long_rope and tokens > self.max_positions:
            raise UserError(
                f"a conversation may reach {tokens} tokens, and LongRoPE is supported up to the model's "
                f"original_max_position_embeddings, {self.max_positions}; lower --max-new-tokens or --max-prompt-tokens"
            )

    def _qkv_order(self) -> Tensor | None:
        """Return an order of the q and k rows that lets the ops apply a partial RoPE, or None for a full RoPE.

        A RoPE on R of a head's D elements pairs i with i + R/2, while the ops pair i with i + D/2. Reordering q and k
        alike changes no product q·k.
        """
        if self.rotary_size == self.head_size:
            return None
        turned, still = self.rotary_size // 2, (self.head_size - self.rotary_size) // 2
        rows = torch.arange((self.heads + 2 * self.kv_heads) * self.head_size, device="cpu").view(-1, self.head_size)
        first, second, third, fourth = rows[: -self.kv_heads].split([turned, turned, still, still], 1)
        return torch.cat([torch.cat([first, third, second, fourth], 1), rows[-self.kv_heads :]]).flatten()
