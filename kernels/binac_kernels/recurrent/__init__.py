"""Causal convolutions and the gated delta rule, on a forest and one token at a time."""

from binac_kernels.recurrent.convolution import convolve
from binac_kernels.recurrent.delta import delta_rule
from binac_kernels.recurrent.delta_fla import fla_obstacle
from binac_kernels.recurrent.layout import RecurrentLayout, recurrent_layout
from binac_kernels.recurrent.shape import RecurrentShape
from binac_kernels.recurrent.step import convolve_step, delta_step

__all__ = [
    "RecurrentLayout",
    "RecurrentShape",
    "convolve",
    "convolve_step",
    "delta_rule",
    "delta_step",
    "fla_obstacle",
    "recurrent_layout",
]
