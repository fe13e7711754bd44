"""Fused kernels in place of a model's norms and gates: liger-kernel's on CUDA if it is installed, and ours on a CPU.

A module is replaced only if a comparison shows that it computes the formula of the kernel.
"""

from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from binac_fast.model.backends.native import native_norm
from binac_fast.model.general.passes import changed, current
from binac_fast.model.runtime import Runtime

EPSILONS = ("variance_epsilon", "eps")  # a norm's names for it
GATED_MLP = ("down_proj", "act_fn", "gate_proj", "up_proj")  # all that a plain gated MLP's forward names, in its order
LIGER_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "LigerSiLUMulFunction": F.silu,
    "LigerGELUMulFunction": partial(F.gelu, approximate="tanh"),
}
LARGEST_LIGER_ROW = 1 << 16


@torch.no_grad()
def fuse(modules: Iterable[Any], runtime: Runtime) -> None:
    cuda = runtime.device.type != "cpu"
    if runtime.backend == "torch" or (not find_spec("liger_kernel") if cuda else runtime.backend != "auto"):
        return
    offsets: dict[tuple[type, int], float | None] = {}
    for module in modules:
        if (eps := _epsilon(module, runtime)) is not None:
            if (kind := (type(module), len(module.weight))) not in offsets:
                offsets[kind] = _norm_offset(module, eps)
            if (offset := offsets[kind]) is not None:
                kernel = partial(liger_norm if cuda else native_norm, weight=module.weight, eps=eps, offset=offset)
                module.forward = partial(_either, kernel, module.forward)
        elif cuda and (gate := _gate(module)):
            module.forward = partial(_either, partial(_liger_mlp, module, gate), module.forward)


def _either(fused: Callable[[Tensor], Tensor], stock: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    runtime = current().runtime
    return stock(x) if x.dtype != runtime.dtype or runtime.variant("liger") == "torch" else fused(x)


def _epsilon(module: Any, runtime: Runtime) -> float | None:
    """Return the epsilon of a module that may be a plain RMS norm: it has one weight, and takes one input."""
    weights, code = list(module.parameters()), getattr(module.forward, "__code__", None)
    if not type(module).__name__.endswith("RMSNorm") or code is None or code.co_argcount != 2 or len(weights) != 1:
        return None
    if (weights[0].ndim, weights[0].dtype) != (1, runtime.dtype) or weights[0] is not getattr(module, "weight", None):
        return None
    return next((vars(module)[name] for name in EPSILONS if name in vars(module)), None)


def _norm_offset(norm: Any, eps: float) -> float | None:
    """Return what the norm adds to its weight, or None if it is no RMS norm over the last dimension."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    weight = draw(norm.weight.shape)
    x = draw(1, 3, len(weight)) * torch.tensor([[eps**0.5], [1], [1e4]], device="cpu")
    with changed([(norm, "weight", weight)]):
        theirs = norm(x)
    normed = F.rms_norm(x, weight.shape, eps=eps)
    return next((n for n in (0.0, 1.0) if torch.allclose(theirs, normed * (weight + n), 1e-4, 1e-5)), None)


def _gate(mlp: Any) -> str | None:
    """Return the name of liger-kernel's gate, if the module is down_proj(act_fn(gate_proj(x)) * up_proj(x))."""
    code = getattr(mlp.forward, "__code__", None)
    if code is None or code.co_names != GATED_MLP or code.co_argcount != 2:
        return None
    x = torch.linspace(-8, 8, 33, device="cpu") ** 3 / 8
    stubs = {"gate_proj": torch.clone, "up_proj": lambda x: x.flip(0), "down_proj": torch.clone}
    if getattr(mlp.up_proj, "out_features", LARGEST_LIGER_ROW) >= LARGEST_LIGER_ROW or list(mlp.act_fn.parameters()):
        return None
    with changed((mlp, name, stub) for name, stub in stubs.items()):
        theirs = mlp(x)
    ours = {name: activation(x) * x.flip(0) for name, activation in LIGER_GATES.items()}
    return next((name for name in ours if torch.allclose(theirs, ours[name], 1e-5, 1e-4)), None)


def liger_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    from liger_kernel.ops import LigerRMSNormFunction

    # "gemma" computes all in fp32. The backward pass must not overwrite a gradient that a residual sum shares.
    return LigerRMSNormFunction.apply(x, weight, eps, offset, "gemma", False)


def liger_gate(name: str, gate: Tensor, up: Tensor) -> Tensor:
    """Its backward pass overwrites `gate` and `up`."""
    from liger_kernel import ops

    return getattr(ops, name).apply(gate, up)


def _liger_mlp(mlp: Any, gate: str, x: Tensor) -> Tensor:
    return mlp.down_proj(liger_gate(gate, mlp.gate_proj(x), mlp.up_proj(x)))
