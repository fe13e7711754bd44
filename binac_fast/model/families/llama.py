"""Llama, which SmolLM2 is too, and SmolLM3."""

from typing import Any, ClassVar

import torch

from binac_fast.errors import UserError
from binac_fast.model.families.family import FULL, SLIDING, Family
from binac_fast.model.families.spec import Rope


class Llama(Family):
    settings = ("pretraining_tp",)
    bias_settings = ("attention_bias", "mlp_bias")
    example: ClassVar[dict[str, Any]] = {"head_dim": 64}


class SmolLM3(Family):
    """Some layers have no RoPE."""

    settings = ("no_rope_layers", "no_rope_layer_interval", "use_sliding_window")
    bias_settings = ("attention_bias", "mlp_bias")
    allowed_layer_types = (FULL, SLIDING)
    example: ClassVar[dict[str, Any]] = {"head_dim": 128, "no_rope_layers": [1, 0]}

    def layer_types(self) -> list[str]:
        types = super().layer_types()
        if SLIDING in types and not self.config.use_sliding_window:  # transformers' kinds of attention then disagree
            raise UserError(f"a smollm3 model with {SLIDING!r} in layer_types needs use_sliding_window")
        return types

    def ropes(self) -> tuple[Rope, ...]:
        ropes, none = super().ropes(), Rope(torch.zeros(self.head_size() // 2))
        has_rope = self.config.no_rope_layers  # despite its name, 1 stands for a layer with RoPE
        if len(has_rope) < len(ropes):
            raise UserError(f"the model's no_rope_layers lists {len(has_rope)} of its {len(ropes)} layers")
        return tuple(rope if has else none for rope, has in zip(ropes, has_rope, strict=False))
