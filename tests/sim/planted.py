"""Faults to plant in a Triton kernel, on the simulated device."""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.interpreter import _interpreter as memory

from sim import kernels
from sim.interpreter import from_floats

# Every kernel that a run launches, and its op.
OPS = {
    "products_kernel": "linear",
    "sums_kernel": "linear",
    "add_norm_kernel": "add_norm",
    "add_norm_backward_kernel": "add_norm",
    "qkv_kernel": "qkv",
    "qkv_backward_kernel": "qkv",
    "gate_kernel": "gate",
    "queries_kernel": "tree_attention",
    "dkv_kernel": "tree_attention",
    "sum_pieces_kernel": "tree_attention",
    "split_kernel": "decode_attention",
    "merge_kernel": "decode_attention",
    "absorb_kernel": "head",
    "finish_kernel": "head",
    "sum_kernel": "sample",
    "pick_kernel": "sample",
    "tally_kernel": "sample",
    "cut_kernel": "sample",
}
# And those that only Qwen3.5 and the general decoder launch.
FURTHER_OPS = {
    "projection_kernel": "split",
    "convolution_kernel": "convolution",
    "conv_step_kernel": "recurrent_step",
    "delta_step_kernel": "recurrent_step",
}


def always(options):
    return True


def pipelined(options):
    return options["num_stages"] > 1


def compile_error(patch, names, when=always):
    launch = InterpretedFunction.run

    def failing(kernel, *args, **kwargs):
        if kernel.fn.__name__ in names and when(kwargs):
            raise RuntimeError(f"at 61:4:\n    x = helper(y)\n        ^\n{kernel.fn.__name__} does not compile")
        return launch(kernel, *args, **kwargs)

    patch.setattr(InterpretedFunction, "run", failing)


def tenth_too_much(patch, names, when=always):
    """In every number that the kernel stores or adds, also when a graph replays it."""
    run, store, add, active = kernels._run, memory.store, memory.atomic_rmw, [False]

    def wrong(values):
        if not active[0]:
            return values
        if values.dtype == np.uint16:  # the bits of a bf16
            return from_floats((values.astype(np.uint32) << 16).view(np.float32) * 1.1, tl.bfloat16).data
        return (values * 1.1).astype(values.dtype)

    def noting(kernel, grid, args, kwargs):
        active[0] = kernel.fn.__name__ in names and when(kwargs)
        run(kernel, grid, args, kwargs)

    patch.setattr(kernels, "_run", noting)
    patch.setattr(memory, "store", lambda to, values, *rest: store(to, wrong(values), *rest))
    patch.setattr(memory, "atomic_rmw", lambda op, to, values, *rest: add(op, to, wrong(values), *rest))


FAULTS = {"compile_error": compile_error, "tenth_too_much": tenth_too_much}
