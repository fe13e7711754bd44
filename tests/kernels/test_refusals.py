"""The mistakes that a caller makes. Each is named, in eager mode and under torch.compile."""

import math
import re
import subprocess
import sys

import pytest
import torch
from torch import ones, zeros

import binac_kernels as ops

FOREST = ops.pack_forest([[1, 2, 3], [1, 2, 4, 5, 6]])
LIVE, SLOTS = FOREST.positions >= 2, torch.arange(6)
POOL = zeros(9, 2, 8)
TABLE, LENGTHS = zeros(3, 5).int(), ones(3).int()
HEAD = {"hidden": zeros(2, 5, 8), "weight": zeros(20, 8), "targets": zeros(2, 5).long()}
VALID = {
    "token_logprobs": HEAD,
    "policy_loss": HEAD | {"old_logp": None, "reward": zeros(2, 5)},
    "head_logits": {"hidden": zeros(3, 8), "weight": zeros(20, 8)},
    "sample_tokens": {"logits": zeros(2, 5), "uniform": zeros(2), "temperature": 1.0},
    "rotary": {"x": zeros(3, 2, 8), "cos": zeros(3, 4), "sin": zeros(3, 4)},
    "qkv_rotary": {"qkv": zeros(3, 16), "cos": zeros(3, 2), "sin": zeros(3, 2), "heads": 2, "kv_heads": 1},
    "add_norm": {"residual": zeros(3, 8), "update": zeros(3, 8), "weight": ones(8)},
    "gated_activation": {"gate_up": zeros(3, 8), "activation": "silu"},
    "split_projection": {"projected": zeros(3, 8), "sizes": [5, 3]},
    "pack_forest": {"sequences": zeros(2, 3).long()},
    "tree_layout": {"forest": FOREST, "queries": LIVE, "slots": SLOTS, "device": "cpu"},
    "tree_attention": {"q": zeros(4, 6, 8), "k": zeros(4, 2, 8), "v": zeros(4, 2, 8), "context": (POOL, POOL)}
    | {"layout": ops.tree_layout(FOREST, LIVE, SLOTS, device="cpu")},
    "plan_decode": {"table": TABLE, "lengths": LENGTHS, "group": 2},
    "decode_attention": {"q": zeros(3, 4, 8), "k_cache": POOL, "v_cache": POOL, "table": TABLE, "lengths": LENGTHS}
    | {"plan": ops.plan_decode(TABLE, LENGTHS, 2)},
}
MISTAKES = {
    "token_logprobs": [
        ({"weight": zeros(8, 20)}, r"weight \[V, H\], not \[2, 5, 8\] and \[8, 20\]"),
        ({"weight": zeros(8)}, r"weight \[V, H\]"),
        ({"weight": torch.nn.Linear(8, 20)}, "weight must be a tensor, not Linear"),
        ({"weight": zeros(20, 8).bfloat16()}, "one dtype"),
        ({"weight": zeros(20, 8).double()}, "fp32, bf16 or fp16"),
        ({"weight": zeros(20, 8, device="meta")}, "weight on meta"),
        ({"targets": zeros(2, 4).long()}, r"targets must have shape \[2, 5\], not \[2, 4\]"),
        ({"targets": zeros(2, 5, 1).long()}, "targets must have shape"),
        ({"targets": zeros(2, 5)}, "targets must be torch.int64"),
        ({"targets": [[0] * 5] * 2}, "targets must be a tensor, not list"),
        ({"targets": torch.full((2, 5), 20)}, r"\[0, 20\) or -100, not 20"),
        ({"targets": torch.full((2, 5), -1).int()}, "not -1"),
        ({"temperature": 0.0}, "temperature must be positive and finite, not 0.0"),
        ({"temperature": math.nan}, "temperature must be positive"),
        ({"temperature": torch.tensor(0.5)}, "temperature must be a number, not Tensor"),
        ({"temperature": None}, "temperature must be a number"),
        ({"softcap": 0.0}, "softcap must be positive"),
        ({"workspace_bytes": 10}, "workspace_bytes must be at least"),
        ({"workspace_bytes": 1e9}, "workspace_bytes must be an integer"),
        ({"backend": "cuda"}, "backend must be"),
    ],
    "policy_loss": [
        ({"reward": zeros(2)}, r"reward must have shape \[2, 5\], not \[2\]"),
        ({"reward": None}, "reward must be a tensor"),
        ({"baseline": 0.5}, "baseline must be a tensor or None, not float"),
        ({"old_logp": zeros(2, 5).bfloat16()}, "old_logp must be torch.float32"),
        ({"shaped": zeros(2, 5)}, "shaped must be torch.bool"),
        ({"row_weight": zeros(2, 5, device="meta")}, "row_weight must be on cpu"),
        ({"objective": ops.Objective(beta=0.1)}, "needs ref_logp"),
        ({"objective": {"beta": 0.0}}, "objective must be an Objective"),
    ],
    "head_logits": [({"hidden": zeros(2, 5, 8)}, r"hidden must be \[B, H\]")],
    "sample_tokens": [
        ({"logits": zeros(2, 5).bfloat16()}, "logits must be fp32"),
        ({"logits": zeros(2, 1, 5)}, r"logits must be fp32 \[B, V\]"),
        ({"uniform": zeros(3)}, "uniform must have shape"),
        ({"temperature": -1.0}, "temperature must be positive"),
        ({"temperature": ones(3)}, "temperature must have shape"),
        ({"temperature": "1"}, "temperature must be a number"),
    ],
    "rotary": [
        ({"x": zeros(3, 2, 7)}, "even D"),
        ({"x": zeros(2, 3, 8)}, r"for x \[T, heads, D\] \[2, 3, 8\], not \[3, 4\]"),
        ({"cos": zeros(3, 8)}, r"cos and sin must be \[T, D/2\]"),
        ({"sin": zeros(3, 4).bfloat16()}, "cos and sin must be fp32"),
    ],
    "qkv_rotary": [
        ({"heads": 2.0}, "heads must be an integer"),
        ({"cos": zeros(3, 4)}, r"cos and sin must be \[T, D/2\]"),
        ({"weights": (ones(4), ones(8))}, r"each of weights must be fp32, bf16 or fp16 \[4\]"),
        ({"heads": 3}, "not 3 . 2 × 1 heads"),
    ],
    "add_norm": [
        ({"residual": zeros(2, 3, 8)}, r"residual must be fp32, bf16 or fp16 \[T, features\]"),
        ({"update": zeros(2, 8)}, "update has 2 rows, and residual 3"),
        ({"update": zeros(3, 6)}, r"update must have parts of sizes \[8\]"),
        ({"weight": ones(7)}, r"weight must be fp32, bf16 or fp16 \[8\]"),
        ({"weight": ones(8, requires_grad=True)}, "weight gets no gradient"),
    ],
    "gated_activation": [
        ({"activation": "relu"}, "activation must be silu or gelu_tanh"),
        ({"gate_up": zeros(3, 7)}, r"gate_up must have parts of sizes \[4, 4\]"),
    ],
    "split_projection": [({"sizes": [5, 2]}, "sizes must sum to the projection's 8 columns")],
    "pack_forest": [
        ({"sequences": zeros(2, 3)}, "sequences must be rows of integers"),
        ({"sequences": zeros(3).long()}, "sequences must be rows of integers"),
        ({"sequences": torch.full((2, 3), -100)}, "must not be negative"),
        ({"labels": zeros(2, 2).long()}, "same length"),
    ],
    "tree_layout": [
        ({"forest": [[1, 2]]}, "forest must come from pack_forest"),
        ({"queries": ~LIVE}, "node 1 has one that is not"),
        ({"queries": LIVE.long()}, "queries must be torch.bool"),
        ({"slots": None}, "slots must say"),
        ({"slots": -SLOTS}, "node 1 has slot -1"),
        ({"slots": zeros(2).long()}, r"slots must be torch.int64 \[6\]"),
    ],
    "tree_attention": [
        ({"q": zeros(1, 6, 4, 8)}, r"q must be \[rows, Hq, D\]"),
        ({"v": zeros(4, 2, 6)}, r"q must be \[rows, Hq, D\]"),
        ({"q": zeros(4, 3, 8)}, "3 heads"),
        ({"q": zeros(6, 4, 8), "k": zeros(2, 4, 8), "v": zeros(2, 4, 8), "context": None}, r"\[rows, heads, D\]"),
        ({"k": zeros(4, 2, 8).half()}, "one floating dtype"),
        ({"k": zeros(4, 2, 8, device="meta")}, "one device"),
        ({"layout": FOREST}, "6 live nodes"),
        ({"layout": ones(4, 4).bool()}, "layout must come from tree_layout or pack_forest"),
        ({"layout": ops.tree_layout(FOREST, LIVE, SLOTS, device="meta")}, "layout is for meta"),
        ({"context": None}, "context=.* is needed"),
        ({"context": [zeros(1, 2, 8)] * 2}, "has 1 slots"),
        ({"context": [zeros(9, 3, 8)] * 2}, "k_cache has 3"),
        ({"context": [POOL.half()] * 2}, "one floating dtype"),
        ({"context": [zeros(9, 8, 2).mT] * 2}, "stride 1"),
        ({"context": [POOL.clone().requires_grad_()] * 2}, "no gradient"),
        ({"window": 0}, "window must be positive"),
        ({"window": (4, 0)}, "window must be an integer"),
        ({"softcap": 0.0}, "softcap must be positive"),
        ({"scale": math.nan}, "scale must be positive"),
        ({"scale": torch.tensor(0.5)}, "scale must be a number"),
        ({"backend": "flash"}, "backend must be"),
    ],
    "plan_decode": [({"table": TABLE.long()}, "must be int32"), ({"group": 0}, "group must be at least 1")],
    "decode_attention": [
        ({"q": zeros(2, 4, 8)}, "2 rows, but table has 3"),
        ({"q": zeros(3, 4, 8).half()}, "one floating dtype"),
        ({"q": zeros(3, 4, 8, requires_grad=True)}, "torch.no_grad"),
        ({"v_cache": zeros(7, 2, 8)}, "k_cache and v_cache"),
        ({"lengths": ones(2).int()}, r"lengths \[B\]"),
        ({"plan": ops.plan_decode(TABLE, LENGTHS, 8)}, "3 rows and group 2"),
        ({"plan": zeros(1, 16, 16, device="meta").int()}, "one device"),
        *(({"lengths": LENGTHS + 5, "backend": backend}, "lengths must lie") for backend in ("auto", "torch")),
        *(({"table": TABLE - 1, "backend": backend}, "slot outside") for backend in ("auto", "torch")),
    ],
}


def test_every_op_is_covered_and_its_valid_call_runs():
    assert set(VALID) == set(MISTAKES) == {name for name in ops.__all__ if name.islower()}
    for name, arguments in VALID.items():
        getattr(ops, name)(**arguments)


@pytest.mark.parametrize(
    ("name", "change", "message"), [(name, *mistake) for name, mistakes in MISTAKES.items() for mistake in mistakes]
)
def test_a_mistake_is_named(name, change, message):
    op, arguments = getattr(ops, name), VALID[name] | change
    with pytest.raises(ValueError, match=message):
        op(**arguments)
    torch.compiler.reset()
    with pytest.raises((ValueError, torch._dynamo.exc.Unsupported)) as raised:
        torch.compile(op, fullgraph=True, dynamic=True, backend="eager")(**arguments)
    # torch's own error ends with source lines, which hold the message whatever went wrong.
    assert re.search(message, str(raised.value).partition("from user code")[0])


def test_sizes_that_depend_on_the_data_are_compared_when_the_graph_runs():
    def logp(hidden, weight, targets, rows, wanted):
        return ops.token_logprobs(hidden[rows], weight, targets[wanted])[0]

    compiled = torch.compile(logp, fullgraph=True, backend="aot_eager")
    masks = ones(2, 5).bool(), torch.eye(2, 5).bool()
    with pytest.raises(RuntimeError, match="Runtime assertion failed for expression Eq"):
        compiled(*HEAD.values(), *masks)
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"weight \[V, H\], not .*\[8, 20\]"):
        compiled(*(HEAD | {"weight": zeros(8, 20)}).values(), *masks)


@pytest.mark.gpu
@pytest.mark.no_sim("a device-side assert")
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_target_out_of_range_stops_a_gpu(backend):
    """In a process of its own, since a device-side assert ends the CUDA context."""
    code = f"""
import torch, binac_kernels
torch.set_default_device("cuda")
print(binac_kernels.token_logprobs(torch.ones(1, 8), torch.ones(3, 8), torch.tensor([3]), backend={backend!r}))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode != 0
    assert "targets must be in [0, 3)" in done.stdout + done.stderr
