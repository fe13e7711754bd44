"""The shapes of published models, from their config.json, so that they can be counted and timed without a download."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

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


ARCHITECTURES = {
    "gemma-2b": _tied("gemma", 256_000, 2048, 16_384, 18, 8, 1, 256, 8192),
    "gemma-2-2b": _tied("gemma2", 256_000, 2304, 9216, 26, 8, 4, 256, 8192, sliding_window=4096),
    "gemma-3-1b": _tied("gemma3_text", 262_144, 1152, 6912, 26, 4, 1, 256, 32_768, sliding_window=512),
    "llama-3.2-1b": _tied("llama", 128_256, 2048, 8192, 16, 32, 8, 64, 131_072),
    "qwen2.5-1.5b": _tied("qwen2", 151_936, 1536, 8960, 28, 12, 2, 128, 32_768),
    "qwen3-1.7b": _tied("qwen3", 151_936, 2048, 6144, 28, 16, 8, 128, 40_960),
}


def model_config(model: str) -> Any:
    """Of a folder with a config.json, an alias or a Hub id. Those in the table are not looked up on the Hub."""
    if Path(model, "config.json").is_file():
        return Pretrained(str(Path(model).resolve())).config
    listed = ARCHITECTURES.get(model.lower().removesuffix("-it").removesuffix("-instruct"))
    return AutoConfig.for_model(**listed) if listed else Pretrained(model).config
