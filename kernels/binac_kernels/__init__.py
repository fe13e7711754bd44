"""Fused ops for reinforcement learning on language models."""

from binac_kernels.attention import TreeLayout, decode_attention, plan_decode, tree_attention, tree_layout
from binac_kernels.forest import Forest, pack_forest
from binac_kernels.head import (
    Objective,
    PolicyLoss,
    head_logits,
    policy_loss,
    sample_tokens,
    token_logprobs,
)
from binac_kernels.layer import LoraLinear, Projection, add_norm, gated_activation, qkv_rotary, split_projection
from binac_kernels.rotary import rotary

__all__ = [
    "Forest",
    "LoraLinear",
    "Objective",
    "PolicyLoss",
    "Projection",
    "TreeLayout",
    "add_norm",
    "decode_attention",
    "gated_activation",
    "head_logits",
    "pack_forest",
    "plan_decode",
    "policy_loss",
    "qkv_rotary",
    "rotary",
    "sample_tokens",
    "split_projection",
    "token_logprobs",
    "tree_attention",
    "tree_layout",
]
