"""Dense Granite: a Llama with four multipliers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from binac_fast.model.families.family import Family
from binac_fast.model.families.spec import ModelSpec

MULTIPLIERS = {
    "embedding_multiplier": 12,
    "residual_multiplier": 0.22,
    "attention_multiplier": 1 / 64,
    "logits_scaling": 8,
}


class Granite(Family):
    settings = tuple(MULTIPLIERS)
    bias_settings = ("attention_bias", "mlp_bias")
    example: ClassVar[dict[str, Any]] = {"head_dim": 64, **MULTIPLIERS}  # those of Granite 3.3 2B

    def describe(self) -> ModelSpec:
        """Our residual stream is Granite's over m, the residual multiplier, so that updates are added as they are.

        Only norms read the stream, and the norm of x/m with an epsilon of ε/m² is that of x with ε.
        """
        spec, config = super().describe(), self.config
        return replace(
            spec,
            attention_scale=float(config.attention_multiplier),
            embedding_scale=config.embedding_multiplier / config.residual_multiplier,
            norm_eps=spec.norm_eps / config.residual_multiplier**2,
        )

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        for name in MULTIPLIERS:
            if not 0 < (value := getattr(self.config, name)) < math.inf:
                yield f"{name} to {value}"

    def logit_divisor(self) -> float:
        return float(self.config.logits_scaling)
