"""The bytes and FLOPs of one launch.

A tensor argument is read or written once, by the elements of its view, with no credit for the L2 cache. The tables
below hold the exceptions.
"""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from bench.ledger.counts import Launch

Values = Callable[[Tensor], np.ndarray]  # what an integer or uploaded tensor on the device holds
Rule = Callable[[Any, Values], dict[str, float]]  # by argument, how often its view is moved; and "flops"

GEMMS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
GATHERS = {"index", "index_select", "gather", "embedding"}  # of their first tensor, they read as much as they write
SCATTERS = {"index_copy_": 1, "index_put_": 1, "scatter_": 1, "index_add_": 2, "scatter_add_": 2}  # passes over it
OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "exponential_"}


def size(tensor: Tensor) -> int:
    """In bytes. A broadcast dimension counts once."""
    lengths = (
        length if stride else min(length, 1) for length, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return math.prod(lengths) * tensor.element_size()


def torch_launch(name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], causal: bool = False) -> Launch:
    read, written, flops = sum(map(size, inputs)), sum(map(size, outputs)), 0
    if name in GEMMS:
        a, b = inputs[-2:]
        name, flops = f"GEMM {' × '.join(map(str, (*a.shape, b.shape[-1])))}", 2 * a.numel() * b.shape[-1]
    elif name == "_grouped_mm":  # as if every expert had some token
        flops = 2 * inputs[0].numel() * inputs[1].shape[-1]
    elif name in GATHERS:
        read += written - size(inputs[0])
    elif name in SCATTERS:
        read, written = read - size(inputs[0]), SCATTERS[name] * size(inputs[-1])
    elif name in OVERWRITES or name.startswith("new_") or name.endswith("_like"):
        read -= size(inputs[0])
    elif name.startswith("_scaled_dot_product"):
        backward = name.endswith("backward")
        q, k = inputs[backward : backward + 2]
        keys = (k.shape[-2] + 1) / 2 if causal else k.shape[-2]
        flops = round(2 * (5 if backward else 2) * q.numel() * keys)
    return Launch(name, read + written, flops)


def triton_launch(name: str, arguments: dict[str, Any], programs: int, values: Values) -> Launch:
    rule = KERNELS[name](SimpleNamespace(**arguments), values) if name in KERNELS else {}
    if unknown := rule.keys() - arguments.keys() - {"flops"}:
        raise KeyError(f"the ledger's rule for {name} names {', '.join(unknown)}, which the kernel does not take")
    moved = sum(size(value) * rule.get(key, 1) for key, value in arguments.items() if isinstance(value, Tensor))
    return Launch(name, round(moved), round(rule.get("flops", 0)), programs)


def _fixed(**passes: float) -> Rule:
    return lambda *_: passes


def _attention_flops(a: Any, products: int, keys: np.ndarray) -> float:
    """`keys` is how many each row would see without a window."""
    pairs = int(np.minimum(keys, a.window or keys.max()).sum())
    return 2 * products * pairs * a.KV_HEADS * a.GROUP * a.SIZE


def _decode_attention(a: Any, values: Values) -> dict[str, float]:
    """Each block of rows reads its distinct keys once. Every split is taken to write its partial result."""
    table, lengths = values(a.table_ptr), values(a.lengths_ptr)
    seen = [row[max(0, length - (a.window or length)) : length] for row, length in zip(table, lengths, strict=True)]
    keys = sum(len(np.unique(np.concatenate(seen[row : row + a.ROWS]))) for row in range(0, len(seen), a.ROWS))
    pool = keys / len(a.k_ptr)
    return {"k_ptr": pool, "v_ptr": pool, "table_ptr": keys / table.size, "flops": _attention_flops(a, 2, lengths)}


def _tree_queries(a: Any, values: Values) -> dict[str, float]:
    addresses = values(a.path_addresses_ptr)
    pool = 0 if a.k_cache_ptr is None else len(np.unique(addresses[addresses < 0])) / len(a.k_cache_ptr)
    flops = _attention_flops(a, 2 if a.dq_ptr is None else 3, values(a.positions_ptr) + 1)
    return {"k_cache_ptr": pool, "v_cache_ptr": pool, "flops": flops}


def _tree_keys(a: Any, values: Values) -> dict[str, float]:
    ends = values(a.ends_ptr)
    rows = np.arange(len(ends))
    live_keys = rows + 1 - np.searchsorted(np.sort(ends), rows, side="right")  # context gets no gradient
    products = 1 + (a.v_pieces_ptr is not None) + 2 * (a.k_pieces_ptr is not None)
    return {"flops": _attention_flops(a, products, live_keys)}


def _adds_low_rank(a: Any, _: Values) -> dict[str, float]:
    """A kernel that takes PARTS reads tiles: it multiplies by every slot's B, and masks rows that chose another."""
    return {"flops": 2 * a.tokens * a.WIDTH * a.RANK * (a.SLOTS if hasattr(a, "PARTS") else 1)}


def _qkv(a: Any, values: Values) -> dict[str, float]:
    pool = a.tokens / (a.pool_size or 1)
    return _adds_low_rank(a, values) | {"k_cache_ptr": pool, "v_cache_ptr": pool}


def _tally(a: Any, values: Values) -> dict[str, float]:
    """The most that it can move: no credit is given for the blocks that it skips, which depend on the logits.

    A pass leaves the rows without its limit at once. The others read the earlier tallies and add to one more.
    """
    steps, counts, by_mass = a.tallies_ptr.shape[1], values(a.top_k_ptr) > 0, values(a.top_p_ptr) < 1
    rows = float((by_mass if a.step >= steps // 2 else counts).mean())
    return {"logits_ptr": rows, "sums_ptr": rows, "tallies_ptr": rows * (a.step + 2) / steps}


KERNELS: dict[str, Rule] = {
    "add_norm_kernel": _adds_low_rank,
    "add_norm_backward_kernel": _adds_low_rank,
    "gate_kernel": _adds_low_rank,
    "projection_kernel": _adds_low_rank,
    "qkv_kernel": _qkv,
    # Each row reads and writes its own slot of the pool.
    "conv_step_kernel": lambda a, _: {"tails_ptr": 2 * len(a.slots_ptr) / a.pool_size},
    "delta_step_kernel": lambda a, _: {"states_ptr": 2 * len(a.slots_ptr) / a.pool_size},
    "qkv_backward_kernel": _adds_low_rank,
    "products_kernel": lambda a, _: {"flops": 4 * a.grad_ptr.numel() * a.RANK},
    "sums_kernel": _fixed(grad_b_ptr=2),
    "split_kernel": _decode_attention,
    "queries_kernel": _tree_queries,
    "dkv_kernel": _tree_keys,
    "tally_kernel": _tally,
    "pick_kernel": lambda a, _: {"logits_ptr": min(1, a.BLOCK_V / a.vocab)},
    # `total` is rescaled only where a tile raises a row's peak: the nth tile does so in one row of n, on average.
    "absorb_kernel": _fixed(softmax_ptr=2, total_ptr=0),
    "finish_kernel": lambda a, _: {
        "weight_ptr": 0 if a.total_ptr is None else len(a.targets_ptr) / len(a.weight_ptr),
        "total_ptr": 2,
    },
    # liger-kernel's, which work in place
    "_geglu_tanh_backward_kernel": _fixed(a=2, b=2),
    "_swiglu_backward_kernel": _fixed(a_ptr=2, b_ptr=2),
    "_swiglu_backward_kernel_tiled": _fixed(a_ptr=2, b_ptr=2),
    "_triton_rope": _fixed(q_ptr=2, k_ptr=2),
}
