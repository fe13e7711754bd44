"""Qwen2, which Qwen2.5 is too, Qwen3 and the dense Qwen3.5."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from binac_fast.model.families.family import FULL, SLIDING, Family
from binac_fast.model.families.spec import ModelSpec, Rope
from binac_fast.model.families.tower import TextTower
from binac_kernels.recurrent import RecurrentShape

RECURRENT = "linear_attention"
# In the order of `RecurrentShape`'s fields.
DELTA_NET_SIZES = ("conv_kernel_dim", "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")


class _Qwen(Family):
    settings = ("use_sliding_window", "max_window_layers")
    allowed_layer_types = (FULL, SLIDING)


class Qwen2(_Qwen):
    def biased_modules(self) -> set[str]:
        return {"q_proj", "k_proj", "v_proj"}


class Qwen3(_Qwen):
    bias_settings = ("attention_bias",)

    def describe(self) -> ModelSpec:
        return replace(super().describe(), qk_norm=True)


class Qwen35Text(Family):
    """Most layers are Gated DeltaNets. For text, the three sections of its RoPE all have the same position."""

    settings = ("partial_rotary_factor", *(f"linear_{name}" for name in DELTA_NET_SIZES))
    bias_settings = ("attention_bias",)
    allowed_layer_types = (FULL, RECURRENT)
    partial_rope = True
    example: ClassVar[dict[str, Any]] = {
        "head_dim": 256,
        "layer_types": [RECURRENT, FULL],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }

    def describe(self) -> ModelSpec:
        width, key_heads, heads, key_size, size = (getattr(self.config, f"linear_{name}") for name in DELTA_NET_SIZES)
        return replace(
            super().describe(),
            norm_offset=1.0,
            qk_norm=True,
            output_gate=True,
            delta_net=RecurrentShape(2 * key_heads * key_size + heads * size, width, key_heads, heads, key_size, size),
            recurrent_layers=tuple(number for number, kind in enumerate(self.layer_types()) if kind == RECURRENT),
        )

    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope(FULL),) * len(self.layer_types())

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        if self.activation() != "silu":  # it follows the convolution too
            yield f"hidden_act to {self.activation()!r}"
        if self.config.linear_conv_kernel_dim < 2:
            yield "linear_conv_kernel_dim below 2"
        if FULL not in self.layer_types():
            yield f"layer_types without {FULL}"


class Qwen35(TextTower, Qwen35Text):
    """The published checkpoints, all of which also read images."""

    text_type = "qwen3_5_text"
    image_settings = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
