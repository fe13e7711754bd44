"""Families whose checkpoints also read images. The packed decoder runs their text model alone."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

from binac_fast.model.families.family import Family, unsupported_settings


class TextTower(Family):
    """Comes before the text model's family among a class's bases."""

    tower = "model.language_model"
    text_type: ClassVar[str]  # the `model_type` of the text model
    image_settings: ClassVar[tuple[str, ...]]  # those of the whole config that text does not depend on

    def __init__(self, config: Any) -> None:
        super().__init__(config.text_config)
        self.whole = config

    @classmethod
    def example_config(cls, model_type: str, /, **sizes: Any) -> Any:
        return cls.make_config(model_type, text_config=sizes | cls.example)

    def unsupported(self) -> Iterator[str]:
        if self.config.model_type != self.text_type:
            yield f"text_config's model_type to {self.config.model_type!r}"
        known = ("text_config", "vision_config", "tie_word_embeddings", "initializer_range", *self.image_settings)
        yield from unsupported_settings(self.whole, known)
        yield from super().unsupported()

    def tied(self) -> bool:
        return bool(self.whole.tie_word_embeddings)

    def weight_name(self, stored: str) -> str:
        """Return a text-only model's name for a weight. Checkpoints store the text tower under several prefixes."""
        name = re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", stored)
        return name.replace("model.lm_head.", "lm_head.")
