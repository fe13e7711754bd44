"""Tree attention in C++, for fp32 and bf16 tensors on a CPU. Its arguments are those of `tree_torch`."""

import binac_kernels._native as native

forward = native.tree_attention
backward = native.tree_attention_backward
