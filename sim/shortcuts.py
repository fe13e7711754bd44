"""Shortcuts through Triton's interpreter, which spends most of its time on types rather than on data.

What an operation of triton.language asks of the builder depends only on its arguments' types and constants, as it
must for the compiler. So those calls are traced once, and later made directly.
"""

from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic


class Call(NamedTuple):
    method: Callable[..., Any]
    args: tuple
    slots: list[tuple[int, int]]  # for each argument that is a value: its place in `args`, and among the values


@dataclass(frozen=True)
class Trace:
    """The values are the operation's inputs, followed by each call's result."""

    calls: list[Call]
    result: int
    fields: dict[str, Any]  # the result's, but for its data

    def run(self, values: list[Any]) -> tl.tensor:
        for method, constants, slots in self.calls:
            args = list(constants)
            for place, slot in slots:
                args[place] = values[slot]
            values.append(method(*args))
        tensor = object.__new__(tl.tensor)
        vars(tensor).update(self.fields, handle=values[self.result])
        return tensor


class Tracer:
    """Stands in for the builder during an operation's first call."""

    def __init__(self, inputs: list[TensorHandle]) -> None:
        self.values: list[Any] = list(inputs)
        self.calls: list[Call] = []
        self.complete = len({id(value) for value in inputs}) == len(inputs)

    def __getattr__(self, name: str) -> Any:
        member = getattr(interpreter_builder, name)
        return (lambda *args, **kwargs: self._call(member, args, kwargs)) if callable(member) else member

    def trace(self, result: Any) -> Trace | None:
        slot = self._slot(result.handle) if type(result) is tl.tensor else -1
        return Trace(self.calls, slot, vars(result) | {"handle": None}) if self.complete and slot >= 0 else None

    def _call(self, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        result = method(*args, **kwargs)
        slots = [(place, self._slot(arg)) for place, arg in enumerate(args) if isinstance(arg, TensorHandle)]
        nested = any(isinstance(item, TensorHandle) for arg in args if isinstance(arg, list) for item in arg)
        if kwargs or nested or any(slot < 0 for _, slot in slots):
            self.complete = False
        if slots or isinstance(result, TensorHandle):
            constants = tuple(None if isinstance(arg, TensorHandle) else arg for arg in args)
            self.calls.append(Call(method, constants, slots))
            self.values.append(result)
        return result

    def _slot(self, value: object) -> int:
        return next((slot for slot, known in enumerate(self.values) if known is value), -1)


def _key(value: Any, inputs: list[TensorHandle]) -> Hashable:
    """All that an operation can know of an argument. Its data is added to `inputs`."""
    kind = type(value)
    if kind is tl.tensor:
        inputs.append(value.handle)
        return value.type.name
    if kind is tl.constexpr:
        return _key(value.value, inputs)
    if kind in (tuple, list, tl.tuple):
        return tuple([_key(item, inputs) for item in value])
    return kind, repr(value) if kind in (float, slice) else value  # type: ignore[return-value]


def _traced(operation: Callable[..., Any]) -> Callable[..., Any]:
    traces: dict[Hashable, Trace] = {}

    def call(*args: Any, _semantic: object = None, **kwargs: Any) -> Any:
        if _semantic is not None:  # called by another operation
            return operation(*args, **kwargs, _semantic=_semantic)
        inputs: list[TensorHandle] = []
        key = _key((args, *kwargs.items()) if kwargs else args, inputs)
        if trace := traces.get(key):
            return trace.run(inputs)
        semantic = copy(interpreter_semantic)
        semantic.builder = tracer = Tracer(inputs)
        # As in the compiler, `if other:` asks whether it was given. The interpreter would look at its value.
        with patch.object(tl.tensor, "__bool__", lambda _: True):
            result = operation(*args, **kwargs, _semantic=semantic)
        if trace := tracer.trace(result):
            traces[key] = trace
        return result

    return call


def _once(patch_module: Callable[[Callable], object]) -> Callable[[Callable], object]:
    """The interpreter would patch triton.language anew at every call of a jit function."""
    modules: set[str] = set()

    def patch_language(function: Callable) -> object:
        if function.__module__ not in modules:
            modules.add(function.__module__)
            patch_module(function)
            tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # Triton 3.6's fails on NumPy 2.4
        return SimpleNamespace(restore=lambda: None)

    return patch_language


def install() -> None:
    interpreter._patch_attr = lambda owner, name, member, *_: setattr(owner, name, _traced(member))
    interpreter._patch_lang = _once(interpreter._patch_lang)
    TensorHandle.__post_init__ = lambda self: None  # a check of the interpreter's own casts
    numpy_dtype = interpreter._get_np_dtype
    by_name = cache(lambda name: numpy_dtype(tl.dtype(name)))
    interpreter._get_np_dtype = lambda dtype: by_name("uint64" if dtype.scalar.is_ptr() else dtype.scalar.name)
