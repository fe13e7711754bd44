"""Gemma 1, 2 and 3."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from binac_fast.model.families.family import FULL, SHORT_WINDOW, SLIDING, Family
from binac_fast.model.families.spec import ModelSpec
from binac_fast.model.families.tower import TextTower


class Gemma(Family):
    settings: ClassVar[tuple[str, ...]] = ("hidden_activation",)
    bias_settings = ("attention_bias",)
    example: ClassVar[dict[str, Any]] = {"head_dim": 256}
    activation_setting = "hidden_act"

    def describe(self) -> ModelSpec:
        spec = super().describe()
        return replace(spec, norm_offset=1.0, embedding_scale=spec.hidden**0.5, rounds_embedding_scale=True)

    def activation(self) -> str:
        name = getattr(self.config, self.activation_setting)
        return "gelu_pytorch_tanh" if name == "gelu" else name  # Gemma 1's published config means the tanh form


class Gemma2(Gemma):
    settings = (*Gemma.settings, "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping")
    allowed_layer_types = (FULL, SLIDING)
    example: ClassVar[dict[str, Any]] = Gemma.example | SHORT_WINDOW
    activation_setting = "hidden_activation"

    def describe(self) -> ModelSpec:
        return replace(super().describe(), output_norms=True, attention_scale=self.config.query_pre_attn_scalar**-0.5)

    def attention_softcap(self) -> float | None:
        return self.config.attn_logit_softcapping

    def logit_softcap(self) -> float | None:
        return self.config.final_logit_softcapping


class Gemma3Text(Gemma2):
    settings = (*Gemma2.settings, "sliding_window_pattern")

    def describe(self) -> ModelSpec:
        return replace(super().describe(), qk_norm=True)

    def attention_softcap(self) -> float | None:
        return None  # transformers never applies the setting


class Gemma3(TextTower, Gemma3Text):
    """The sizes that also read images."""

    text_type = "gemma3_text"
    image_settings = ("mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index")

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        if self.logit_softcap():
            yield "final_logit_softcapping, which transformers applies only without a vision tower,"
