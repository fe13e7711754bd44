"""The supported architectures. Each reads its transformers config into one kind of description."""

from typing import Any

from binac_fast.errors import UserError
from binac_fast.model.architecture import Packing
from binac_fast.model.families.family import Family
from binac_fast.model.families.gemma import Gemma, Gemma2, Gemma3, Gemma3Text
from binac_fast.model.families.granite import Granite
from binac_fast.model.families.llama import Llama, SmolLM3
from binac_fast.model.families.mistral import Ministral, Mistral
from binac_fast.model.families.phi import Phi3
from binac_fast.model.families.qwen import Qwen2, Qwen3, Qwen35, Qwen35Text
from binac_fast.model.families.spec import Activation, ModelSpec

__all__ = [
    "FAMILIES",
    "Activation",
    "Family",
    "ModelSpec",
    "Packing",
    "describe",
    "family_of",
    "match_activation",
]

FAMILIES: dict[str, type[Family]] = {  # by model_type
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_text": Qwen35Text,
    "qwen3_5": Qwen35,
    "gemma": Gemma,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3Text,
    "gemma3": Gemma3,
    "mistral": Mistral,
    "ministral": Ministral,
    "smollm3": SmolLM3,
    "granite": Granite,
    "phi3": Phi3,
}


def family_of(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        raise UserError(f"the architecture {config.model_type!r} is not supported; supported: {', '.join(FAMILIES)}")
    return FAMILIES[config.model_type](config)


def describe(config: Any) -> ModelSpec:
    return family_of(config).describe()


def match_activation(model: Any) -> None:
    """Give a transformers Gemma 1 the tanh form that its config's `gelu` means, as transformers 5.17 does not."""
    if model.config.model_type == "gemma" and model.config.hidden_act == "gelu":
        from transformers.activations import ACT2FN

        model.config.hidden_act = family_of(model.config).activation()
        for module in [module for module in model.modules() if hasattr(module, "act_fn")]:
            module.act_fn = ACT2FN[model.config.hidden_act]
