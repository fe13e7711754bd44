"""Gemma 1, 2 and 3."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from binac_fast.model.families.family import FULL, SHORT_WINDOW, SLIDING, Family, unsupported_settings
from binac_fast.model.families.spec import ModelSpec

IMAGE_SETTINGS = ("vision_config", "mm_tokens_per_image", "boi_token_index", "eoi_token_index", "image_token_index")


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
    plain_logits: ClassVar[dict[str, Any]] = {"final_logit_softcapping": None}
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


class Gemma3(Gemma3Text):
    """The text tower of the sizes that also read images."""

    tower = "model.language_model"

    def __init__(self, config: Any) -> None:
        super().__init__(config.text_config)
        self._whole = config

    @classmethod
    def example_config(cls, model_type: str, /, **sizes: Any) -> Any:
        return cls.make_config(model_type, text_config=sizes | cls.example)

    def describe(self) -> ModelSpec:
        return replace(super().describe(), tied=bool(self._whole.tie_word_embeddings))

    def unsupported(self) -> Iterator[str]:
        if self.config.model_type != "gemma3_text":
            yield f"text_config's model_type to {self.config.model_type!r}"
        known = ("text_config", "tie_word_embeddings", "initializer_range", *IMAGE_SETTINGS)
        yield from unsupported_settings(self._whole, known)
        yield from super().unsupported()
        if self.logit_softcap():
            yield "final_logit_softcapping, which transformers applies only without a vision tower,"

    def weight_name(self, stored: str) -> str:
        """Return a text-only model's name for a weight. Checkpoints store the text tower under several prefixes."""
        name = re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", stored)
        return name.replace("model.lm_head.", "lm_head.")

    def end_ids(self) -> int | list[int] | None:
        return getattr(self._whole, "eos_token_id", None) or super().end_ids()
