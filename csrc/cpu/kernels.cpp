// Compiled once for each instruction set. The headers keep everything in an unnamed namespace, so that the copies
// stay apart.
#include "kernels.h"

#include "attention.h"
#include "decoder.h"
#include "gemm.h"
#include "pointwise.h"
#include "sample.h"
#include "softmax.h"
#include "tree_attention.h"

const Kernels KERNELS = {
    kDotPairs,
    packed_floats,
    pack,
    linear,
    matmul,
    decode_attention,
    tree_attention,
    tree_attention_backward,
    sample,
    absorb,
    rotary,
    rms_norm,
    add_norm,
    rms_norm_backward,
    gated,
    gated_backward,
    decode_layers,
};
