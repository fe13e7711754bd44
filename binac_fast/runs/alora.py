"""Keeps an Activated LoRA's config under its own name when PEFT saves it again."""

from pathlib import Path
from typing import Any

from peft import LoraConfig

from binac_fast.runs.adapter_files import CONFIGS


class ActivatedConfig(LoraConfig):
    def save_pretrained(self, save_directory: str, **options: Any) -> None:
        super().save_pretrained(save_directory, **options)
        Path(save_directory, CONFIGS["all"]).replace(Path(save_directory, CONFIGS["reply"]))
