"""The parts of the ops' argument checks, written so that `torch.compile` can trace them.

A traced message can hold no symbolic number. So a public function checks types, shapes, dtypes and devices, with sizes
from `shape_of`, and its custom op checks values, which it has for real.
"""

from collections.abc import Sequence
from numbers import Integral, Real
from types import NoneType
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
KINDS: dict[str, tuple[type, ...]] = {
    "a tensor": (Tensor,),
    "a tensor or None": (Tensor, NoneType),
    "a number": (Real,),
    "a number or None": (Real, NoneType),
    "an integer": (Integral,),
    "an integer or None": (Integral, NoneType),
}


def check_kind(kind: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, KINDS[kind]):
            raise ValueError(f"{name} must be {kind}, not {type(value).__name__}")


def same_sizes(first: Sequence[int], second: Sequence[int]) -> bool:
    """Where `torch.compile` cannot tell, since a size depends on the data, the graph asserts it when it runs."""
    if not torch.compiler.is_compiling():
        return tuple(first) == tuple(second)
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # it loads sympy

    if len(first) != len(second):
        return False
    for a, b in zip(first, second, strict=True):
        if guard_or_false(a != b):
            return False
        torch._check(a == b)
    return True


def shape_of(tensor: Tensor) -> list[Any]:
    return shown(tensor.shape)


def shown(sizes: Sequence[int]) -> list[Any]:
    """For a message only: under `torch.compile` it fixes each dynamic size to its present value."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true, guard_scalar

    # The two guards disagree on a size that depends on the data, which has no value yet and stays a symbol.
    return [guard_scalar(n) if guard_or_false(n == 1) == guard_or_true(n == 1) else n for n in sizes]


def check_positive(**arguments: float | None) -> None:
    for name, value in arguments.items():
        if value is not None and not 0 < value < torch.inf:
            raise ValueError(f"{name} must be positive and finite, not {value}")
