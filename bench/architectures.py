"""The shapes of published models, from their config.json, so that they can be counted and timed without a download."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from binac_fast.errors import UserError
from binac_fast.model.architecture import Architecture
from binac_fast.model.families import describe
from binac_fast.model.loading import Pretrained

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)


def _tied(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    return {"model_type": model_type, **dict(zip(SIZES, sizes, strict=True)), "tie_word_embeddings": True, **others}


def _qwen3_5(hidden: int, intermediate: int, layers: int, heads: int, value_heads: int) -> dict[str, Any]:
    sizes = 248_320, hidden, intermediate, layers, heads, heads // 4, 256, 262_144
    return _tied("qwen3_5_text", *sizes, linear_num_value_heads=value_heads)


# Of a model that also reads images, this holds the text model.
ARCHITECTURES = {
    "gemma-2b": _tied("gemma", 256_000, 2048, 16_384, 18, 8, 1, 256, 8192),
    "gemma-2-2b": _tied("gemma2", 256_000, 2304, 9216, 26, 8, 4, 256, 8192, sliding_window=4096),
    "gemma-3-1b": _tied("gemma3_text", 262_144, 1152, 6912, 26, 4, 1, 256, 32_768, sliding_window=512),
    "llama-3.2-1b": _tied("llama", 128_256, 2048, 8192, 16, 32, 8, 64, 131_072),
    "qwen2.5-1.5b": _tied("qwen2", 151_936, 1536, 8960, 28, 12, 2, 128, 32_768),
    "qwen3-1.7b": _tied("qwen3", 151_936, 2048, 6144, 28, 16, 8, 128, 40_960),
    "qwen3.5-0.8b": _qwen3_5(1024, 3584, 24, 8, 16),
    "qwen3.5-4b": _qwen3_5(2560, 9216, 32, 16, 32),
    "gemma-4-e2b": _tied("gemma4_text", 262_144, 1536, 6144, 35, 8, 1, 256, 131_072)
    | {
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "sliding_window": 512,
        "global_head_dim": 512,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
}


def model_config(model: str) -> Any:
    """Of a folder with a config.json, an alias or a Hub id. Those in the table are not looked up on the Hub."""
    if Path(model, "config.json").is_file():
        return Pretrained(str(Path(model).resolve())).config
    listed = ARCHITECTURES.get(model.lower().removesuffix("-it").removesuffix("-instruct"))
    return AutoConfig.for_model(**listed) if listed else Pretrained(model).config


def architecture(config: Any, general: bool = False) -> Architecture:
    """Describe the model for the packed decoder if that can run it and `general` is not set, or else for the other."""
    if not general:
        with suppress(UserError):
            return describe(config)
    from binac_fast.model.general import GeneralSpec

    return GeneralSpec.of_config(config)
