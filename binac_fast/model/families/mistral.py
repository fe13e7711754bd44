"""Mistral, whose window is in every layer, and Ministral, which lists the layers that have it."""

from typing import Any, ClassVar

from binac_fast.errors import UserError
from binac_fast.model.families.family import FULL, SHORT_WINDOW, SLIDING, Family


class WindowInEveryLayer(Family):
    """`sliding_window` holds for all layers, unless it is None."""

    def layer_types(self) -> list[str]:
        config = self.config
        types = [FULL if config.sliding_window is None else SLIDING] * config.num_hidden_layers
        if (getattr(config, "layer_types", None) or types) != types:
            raise UserError(f"a {config.model_type} model whose layer_types go against sliding_window is not supported")
        return types


class Mistral(WindowInEveryLayer):
    example: ClassVar[dict[str, Any]] = {"head_dim": 128, "sliding_window": 32}

    @classmethod
    def make_config(cls, model_type: str, /, **settings: Any) -> Any:
        return super().make_config("ministral" if "layer_types" in settings else model_type, **settings)


class Ministral(Family):
    allowed_layer_types = (FULL, SLIDING)
    example: ClassVar[dict[str, Any]] = {"head_dim": 128, **SHORT_WINDOW}
