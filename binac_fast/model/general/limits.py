"""The length up to which a model is computed exactly. No short pass shows it, so it is read from the config."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from binac_fast.errors import UserError
from binac_fast.model.families.rope import STATIC_ROPE
from binac_fast.model.general.flat import TUNING, configs_of, text_modules


class Limit(NamedTuple):
    """The longest conversation that is computed exactly."""

    tokens: int
    reason: str

    def require(self, tokens: int, advice: str = "") -> None:
        if tokens > self.tokens:
            raise UserError(f"a conversation may reach {tokens} tokens, and {self.reason}, {self.tokens}{advice}")


def length_limit(lm: Any, chunk: int | None) -> Limit | None:
    """`chunk` is the size of the chunks that some layers attend within, if any do."""
    limits = [limit for config in configs_of(text_modules(lm).values()) for limit in _limits(config)]
    if chunk:
        limits.append(Limit(chunk, "chunked attention is supported up to the model's attention_chunk_size"))
    return min(limits, default=None)


def _limits(config: Any) -> Iterator[Limit]:
    settings = vars(config).get("rope_parameters") or {}
    for rope in [settings] if "rope_type" in settings else filter(lambda x: isinstance(x, dict), settings.values()):
        if (kind := rope.get("rope_type", "default")) == "longrope":
            reason = "LongRoPE is supported up to the model's original_max_position_embeddings"
            yield Limit(rope["original_max_position_embeddings"], reason)
        elif kind == "dynamic":
            reason = "dynamic RoPE is supported up to the model's max_position_embeddings"
            yield Limit(config.max_position_embeddings, reason)
        elif kind not in (*STATIC_ROPE, "proportional"):
            raise UserError(f"its RoPE is of the unknown type {kind!r}")
    if vars(config).get(TUNING):
        yield Limit(config.floor_scale - 1, "attn_temperature_tuning is supported below the model's floor_scale")
