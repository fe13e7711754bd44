"""The layer's fused ops beside unfused torch and Liger code: each alone, and after its projection with LoRA.

The few rows of a decode pass run in a CUDA graph. The many rows of an update run forward and backward.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.peers import layer as unfused
from bench.sheet import OURS, Sheet
from bench.workloads import ALPHA, RANK, Workload
from binac_fast.engine.graphs import captured
from binac_fast.model.families import ModelSpec, Packing
from binac_fast.model.loading import Pretrained
from binac_kernels import LoraLinear, add_norm, gated_activation, qkv_rotary

Function = Callable[[Any], Sequence[Tensor]]
Call = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class _Op:
    packing: Packing  # the projection that it reads
    ours: Function
    peer: Callable[[Tensor, bool], Sequence[Tensor]]  # with Liger or without


def measure(sheet: Sheet, model: str) -> None:
    work, spec = sheet.work, Pretrained(model).spec
    sizes = {"decode": work.rollouts.rows, "update": work.head.rows * work.head.length}
    sheet.note(f"{sizes['decode']} and {sizes['update']:,} rows; the times are for {spec.layers} layers")
    torch.manual_seed(0)
    for size, rows in sizes.items():
        timed = partial(_replayed if size == "decode" else _with_backward, work, spec.layers)
        for name, op in _ops(work, spec, rows).items():
            y = _random(work, rows, sum(op.packing.outputs.values()))
            _compare(sheet, f"{name}_{size}", partial(timed, y), op.ours, op.peer)
            x = _random(work, rows, op.packing.inputs)
            _compare(sheet, f"lora_{name}_{size}", partial(timed, x), *_after_projection(work, op))


def _compare(sheet: Sheet, key: str, timed: Callable[[Function], Call], ours: Function, peer: Any) -> None:
    watch = sheet.time(f"{OURS}, {key}", timed(ours))

    def check(name: str, result: Sequence[Tensor]) -> None:
        for index, pair in enumerate(zip(watch.result, result, strict=True)):
            sheet.agree(f"result {index} of {name}", *pair)

    kinds = {"torch": False, "Liger": True} if sheet.work.cuda else {"torch": False}
    settings = {kind: timed(partial(peer, liger=liger)) for kind, liger in kinds.items()}
    sheet.line(f"layer.{key}", watch.seconds, sheet.best(f"unfused {key}", settings, check))


def _random(work: Workload, *shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device=work.device, dtype=work.dtype) * scale


def _ops(work: Workload, spec: ModelSpec, rows: int) -> dict[str, _Op]:
    angles = torch.rand(rows, spec.head_size // 2, device=work.device) * 7
    rope = {"cos": angles.cos(), "sin": angles.sin(), "heads": spec.heads, "kv_heads": spec.kv_heads}
    residual, weight = _random(work, rows, spec.hidden), _random(work, spec.hidden, scale=0.1)
    return {
        "qkv": _Op(spec.packings["qkv"], partial(qkv_rotary, **rope), unfused.rotary(**rope, dtype=work.dtype)),
        "norm": _Op(
            spec.packings["out"],
            partial(add_norm, residual, weight=weight, eps=unfused.EPS, offset=1.0),
            partial(unfused.add_norm, residual, weight),
        ),
        "gate": _Op(spec.packings["gate_up"], lambda y: [gated_activation(y, "gelu_tanh")], unfused.geglu),
    }


def _after_projection(work: Workload, op: _Op) -> tuple[Function, Any]:
    """Both sides also compute the factors' gradients."""
    inputs, splits, scale = op.packing.inputs, list(op.packing.outputs.values()), ALPHA / RANK
    weight, a = (_random(work, rows, inputs, scale=inputs**-0.5) for rows in (sum(splits), len(splits) * RANK))
    b = _random(work, sum(splits), RANK, scale=0.1)
    linear = LoraLinear(weight, splits=splits, rank=RANK, slots=2)  # as for an actor and a critic
    linear.load(0, a, b, scale, grads=(torch.zeros_like(a).float(), torch.zeros_like(b).float()))
    a, diagonal = a.clone().requires_grad_(), (torch.block_diag(*b.split(splits)) * scale).requires_grad_()
    first_slot = cache(lambda rows: torch.zeros(rows, dtype=torch.int32, device=work.device))

    def ours(x: Tensor) -> Sequence[Tensor]:
        return op.ours(linear(x, 0 if torch.is_grad_enabled() else first_slot(len(x))))

    return ours, lambda x, liger: op.peer(F.linear(x, weight).addmm_(x @ a.T, diagonal.T), liger)


def _replayed(work: Workload, layers: int, x: Tensor, function: Function) -> Call:
    @torch.no_grad()
    def run() -> Sequence[Tensor]:
        return [function(x) for _ in range(layers)][-1]

    capture = cache(partial(captured, run))

    def replay() -> Sequence[Tensor]:
        graph, outputs = capture()
        graph.replay()
        return outputs

    return replay if work.cuda else run


def _with_backward(work: Workload, layers: int, x: Tensor, function: Function) -> Call:
    @cache
    def gradient(index: int, shape: torch.Size, spare: bool) -> Tensor:
        generator = torch.Generator().manual_seed(index)
        return torch.randn(shape, generator=generator).to(work.device, work.dtype)

    def run() -> Sequence[Tensor]:
        for left in reversed(range(layers)):
            leaf = x.detach().requires_grad_()
            outputs = function(leaf)
            # Liger's RoPE overwrites its gradients, so the last layer, whose results are compared, gets copies.
            gradients = [gradient(index, out.shape, left > 0) for index, out in enumerate(outputs)]
            torch.autograd.backward(outputs, gradients if left else [each.clone() for each in gradients])
        return *(out.detach() for out in outputs), leaf.grad

    return run
