"""RoPE's frequencies, from a transformers config."""

from typing import Any

import torch
import torch.nn.functional as F

from binac_fast.errors import UserError
from binac_fast.model.families.spec import Rope

STATIC_ROPE = ("default", "linear", "llama3", "yarn")  # the others change with the sequence's length


def require_static_rope(rope_type: str) -> None:
    if rope_type not in STATIC_ROPE:
        raise UserError(f"the RoPE type {rope_type!r} is not supported; supported: {', '.join(STATIC_ROPE)}")


def rope_settings(config: Any, layer_type: str) -> dict[str, Any]:
    return config.rope_parameters.get(layer_type, config.rope_parameters)


def read_rope(config: Any, layer_type: str, head_size: int, rotary_size: int) -> Rope:
    """Return one type of layer's RoPE. For LongRoPE these are the frequencies for short sequences."""
    settings = rope_settings(config, layer_type)
    if settings["rope_type"] == "default":
        frequencies, gain = 1.0 / settings["rope_theta"] ** (torch.arange(0, rotary_size, 2).float() / rotary_size), 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        own = layer_type if layer_type in config.rope_parameters else None
        frequencies, gain = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config, layer_type=own)
    still = 0, (head_size - rotary_size) // 2
    gains = None if gain == 1 else F.pad(torch.full_like(frequencies, gain), still, value=1.0)
    return Rope(F.pad(frequencies, still), gains)
