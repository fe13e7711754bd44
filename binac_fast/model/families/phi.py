"""Phi-3, which Phi-3.5 and Phi-4 are too."""

from dataclasses import replace
from typing import Any, ClassVar

from binac_fast.model.families.mistral import WindowInEveryLayer
from binac_fast.model.families.spec import ModelSpec


class Phi3(WindowInEveryLayer):
    settings = ("original_max_position_embeddings", "resid_pdrop", "embd_pdrop")
    ported_class = "modeling_phi3.Phi3ForCausalLM"
    partial_rope = True
    example: ClassVar[dict[str, Any]] = {"head_dim": 96, "sliding_window": 32, "partial_rotary_factor": 0.75}

    def describe(self) -> ModelSpec:
        spec = replace(super().describe(), fused_modules=True)
        if not self.has_long_rope():
            return spec
        short = self.config.rope_parameters["original_max_position_embeddings"]
        return replace(spec, max_positions=min(spec.max_positions, short), long_rope=True)

    def has_long_rope(self) -> bool:
        return self.config.rope_parameters["rope_type"] == "longrope"
