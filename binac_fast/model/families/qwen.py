"""Qwen2, which Qwen2.5 is too, and Qwen3."""

from dataclasses import replace

from binac_fast.model.families.family import FULL, SLIDING, Family
from binac_fast.model.families.spec import ModelSpec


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
