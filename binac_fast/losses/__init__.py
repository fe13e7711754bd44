"""What a loss is given and what it returns: per-token tensors of the examples, and the call of a method's function."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from binac_fast.config.code import name_of
from binac_fast.errors import UserError
from binac_fast.types import Example, Loss
from binac_kernels.head import Objective
from binac_kernels.head.layout import Signals
from binac_kernels.head.objective import Policy, policy_terms
from binac_kernels.transfer import upload

CLIP_RATIO = "clip_ratio/region_mean"
INPUTS = ("old_logp", "ref_logp", "teacher_logp")  # a loss function gets those that it has a parameter for


def joined(rows: Iterable[Sequence[float]], device: torch.device, dtype: type[np.generic] = np.float32) -> Tensor:
    """The rows end to end, as [tokens]. The host does not wait for the copy."""
    return upload(torch.from_numpy(np.fromiter(chain.from_iterable(rows), dtype)), device)


def per_token(
    values: Sequence[float], examples: Sequence[Example], device: torch.device, dtype: type[np.generic] = np.float32
) -> Tensor:
    """Each example's value, repeated for each token of its reply, as [tokens]. The host does not wait for the copy."""
    lengths = [len(example.completion.ids) for example in examples]
    with np.errstate(over="ignore"):  # a value beyond fp32 becomes infinite, and the trainer reports that gradient
        return upload(torch.from_numpy(np.repeat(np.array(values, dtype), lengths)), device)


def example_signals(examples: Sequence[Example], objective: Objective, device: torch.device) -> dict[str, Tensor]:
    """The examples' numbers as [tokens] tensors, under the names that `policy_loss` and `Signals` give them."""
    # Where the advantage is exactly 0 in fp64, the kernel must not find a rounding error in fp32.
    exact = [e if e.advantage(objective) else Example(e.completion, 0.0) for e in examples]
    return {
        "reward": per_token([example.reward for example in exact], examples, device),
        "utility": per_token([example.utility for example in exact], examples, device),
        "baseline": per_token([example.baseline for example in exact], examples, device),
        "row_weight": per_token([example.weight for example in examples], examples, device),
        "shaped": per_token([example.shaped for example in examples], examples, device, np.bool_),
    }


def k3(logp: Tensor, ref_logp: Tensor) -> Tensor:
    """Each token's estimate of the KL to the reference, as the fused loss logs it."""
    signals = Signals(*[torch.zeros_like(logp)] * len(Signals._fields))._replace(ref_logp=ref_logp)
    return policy_terms(logp, signals, Policy(Objective(), has_old=False, has_ref=True))[2]


def inputs_of(loss: Loss) -> list[str]:
    """The INPUTS that the function has a parameter for, except those that `functools.partial` has already filled."""
    signature = inspect.signature(loss)
    names = [name for name in INPUTS if name in signature.parameters and name not in getattr(loss, "keywords", ())]
    try:
        signature.bind("logp", "examples", **dict.fromkeys(names))
    except TypeError as error:
        raise UserError(
            f"the loss {name_of(loss)} must take (logp, examples), and may also take {', '.join(INPUTS)}: {error}"
        ) from None
    return names


def call_loss(
    loss: Loss, logp: Sequence[Tensor], examples: Sequence[Example], inputs: Mapping[str, Any]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The function's scalar loss and its metrics, checked. Either a gradient flows from the loss, or it is 0."""
    result, where = loss(list(logp), list(examples), **inputs), f"the loss {name_of(loss)}"
    has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    value, metrics = result if has_metrics else (result, {})
    for name, values in metrics.items():
        if not isinstance(values, Tensor):
            raise UserError(f"{where} must give the metric {name!r} as a tensor, not as a {type(values).__name__}")
        if name in ("loss", "reward"):
            raise UserError(f"{where} has a metric named {name!r}, which is the name of the step's own in the log")
    if isinstance(value, Tensor) and value.ndim:
        raise UserError(f"{where} must return one number, the sum over the examples, not the shape {[*value.shape]}")
    if not isinstance(value, Tensor | Real):
        raise UserError(f"{where} must return a tensor of one number, not a {type(value).__name__}")
    if isinstance(value, Tensor) and value.requires_grad:
        return value, dict(metrics)
    if value != 0:  # a sum over no examples is a constant 0, and a micro-batch may hold none that the function uses
        raise UserError(f"{where} has no gradient; compute it from logp, without item(), detach() or torch.tensor()")
    return logp[0].new_zeros(()), dict(metrics)
