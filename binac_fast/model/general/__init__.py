"""The general decoder: a stock transformers model with our attention plugged in, and LoRA chosen by token."""

from binac_fast.model.general.decoder import GeneralDecoder
from binac_fast.model.general.spec import GeneralSpec

__all__ = ["GeneralDecoder", "GeneralSpec"]
