"""What `load_peft` adds to PEFT's Activated LoRA."""

from functools import partial
from pathlib import Path
from typing import Any

from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from binac_fast.errors import UserError
from binac_fast.runs.adapter_files import CONFIGS


class ActivatedConfig(LoraConfig):
    """Keeps the config under its own name when PEFT saves it again."""

    def save_pretrained(self, save_directory: str, **options: Any) -> None:
        super().save_pretrained(save_directory, **options)
        Path(save_directory, CONFIGS["all"]).replace(Path(save_directory, CONFIGS["reply"]))


def accept_flat_inputs(model: nn.Module) -> None:
    """PEFT needs inputs of [sequences, tokens, features], and some projections, such as shared experts', get others."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.forward = partial(_by_sequence, layer)


def _by_sequence(layer: nn.Module, x: Tensor, **options: Any) -> Tensor:
    sequences = len(options.get("alora_offsets") or x)
    if x.ndim == 3 and len(x) != sequences:
        raise UserError(
            f"PEFT has the offsets of {sequences} prompts for {len(x)} sequences; "
            "repeat the prompts instead of setting num_return_sequences"
        )
    out = type(layer).forward(layer, x.contiguous().view(sequences, -1, x.shape[-1]), **options)
    return out.view(*x.shape[:-1], -1)
