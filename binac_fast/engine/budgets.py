"""How many tokens the KV cache and a micro-batch may hold, from the model's shape and the free memory."""

import gc
import os
import resource
import sys
from dataclasses import dataclass

import psutil
import torch

from binac_fast.errors import UserError
from binac_fast.model.backends import choose_backend
from binac_fast.model.families import ModelSpec
from binac_fast.model.runtime import Runtime

GIB = 1 << 30
RESERVE = 2 * GIB  # the head's workspace, decode buffers and graphs
CPU_CEILINGS = 2 * GIB, 1.2 * GIB  # bytes of the cache and of the activations: more makes a CPU no faster
LEAST_CUDA_CACHE = 4 * GIB  # keeps a step's contexts for its update. The cache never exceeds a third of the memory
LARGEST_MICRO_BATCH = 16_384  # tokens: more makes a GPU no faster
HEADROOM = 0.9  # the share of its memory that a micro-batch plans for, since the allocator's blocks fragment
LEAST_MICRO_BATCH = 512  # tokens: under this GEMMs slow down, so it outranks the ceiling


@dataclass(frozen=True)
class Budgets:
    cache_tokens: int
    micro_batch_tokens: int  # a single longer reply runs with activation checkpointing
    decode_rows: int


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        gc.collect()  # an earlier run of this process leaves its model and cache in a reference cycle
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held: in tensors on a GPU, and otherwise resident."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def weight_bytes(spec: ModelSpec, runtime: Runtime) -> int:
    layer = sum(packing.inputs * sum(packing.outputs.values()) for packing in spec.packings.values())
    tables = spec.vocabulary * spec.hidden * (1 if spec.tied else 2)
    return (layer * spec.layers + tables) * runtime.dtype.itemsize


def require_room_for_weights(spec: ModelSpec, runtime: Runtime) -> None:
    needed, free = weight_bytes(spec, runtime), free_memory(runtime.device)
    if needed > free:
        raise UserError(f"the model needs {needed / GIB:.1f} GiB on {runtime.device}, where {free / GIB:.1f} are free")


def kv_bytes(spec: ModelSpec, runtime: Runtime) -> int:
    """Return the bytes that one token takes in the KV cache."""
    return spec.layers * 2 * spec.kv_heads * spec.head_size * runtime.dtype.itemsize


def activation_bytes(spec: ModelSpec, runtime: Runtime) -> tuple[int, int]:
    """Return the most bytes that one token of an update takes, without and with activation checkpointing."""
    size = runtime.dtype.itemsize
    layer = choose_backend(spec, runtime).saved_width * size
    # Two more layers' worth are the backward pass's own buffers.
    return (spec.layers + 2) * layer, spec.layers * 2 * spec.hidden * size + 3 * layer


def plan_budgets(
    spec: ModelSpec,
    runtime: Runtime,
    free: int,
    longest: int,
    *,
    cache_tokens: int | None = None,
    micro_batch_tokens: int | None = None,
    decode_rows: int | None = None,
) -> Budgets:
    """Divide the `free` bytes that are left beside the weights, so that a conversation of `longest` tokens fits."""
    cache_bytes, cuda = kv_bytes(spec, runtime), runtime.device.type == "cuda"
    saved_bytes, recomputed_bytes = activation_bytes(spec, runtime)
    rows = decode_rows or (256 if cuda else 64)
    cache_ceiling, saved_ceiling = CPU_CEILINGS
    if cuda:  # a full batch of the longest conversations
        cache_ceiling = max(LEAST_CUDA_CACHE, rows * longest * cache_bytes)
        saved_ceiling = LARGEST_MICRO_BATCH * saved_bytes

    if cache_tokens is not None and cache_tokens < longest:
        raise UserError(f"--cache-tokens {cache_tokens} is less than the longest conversation, {longest} tokens")
    usable = free - min(RESERVE, free // 4)
    cache_tokens = cache_tokens or max(longest, _round_down(min(cache_ceiling, usable / 3) / cache_bytes))
    usable -= cache_tokens * cache_bytes
    if usable < longest * recomputed_bytes:
        raise UserError(
            f"{free / GIB:.1f} GiB of free memory cannot hold a KV cache of {cache_tokens} tokens and train on a "
            f"conversation of {longest}; lower --cache-tokens, --max-new-tokens or --max-prompt-tokens"
        )
    fitting = min(max(saved_ceiling / saved_bytes, LEAST_MICRO_BATCH), HEADROOM * usable / saved_bytes)
    return Budgets(cache_tokens, micro_batch_tokens or _round_down(fitting), rows)


def _round_down(tokens: float) -> int:
    """Keep three significant bits, so that a small change in free memory does not change how a run is batched."""
    shift = max(int(tokens).bit_length() - 3, 0)
    return max(int(tokens) >> shift << shift, 1)
