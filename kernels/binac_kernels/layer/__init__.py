"""What lies between a decoder layer's GEMMs, with LoRA folded in."""

from binac_kernels.layer.gate import gated_activation
from binac_kernels.layer.linear import LoraLinear
from binac_kernels.layer.norm import add_norm
from binac_kernels.layer.projection import Projection
from binac_kernels.layer.qkv import qkv_rotary
from binac_kernels.layer.split import split_projection

__all__ = ["LoraLinear", "Projection", "add_norm", "gated_activation", "qkv_rotary", "split_projection"]
