"""Triton's interpreter, made to compute as a GPU does: in bf16, with fp32 scalars, and with libdevice."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

LIBDEVICE: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ("tanh", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rint")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "pow": np.power,
}
# The builder's methods that compute, and would do so on the 16 bits of a bf16 as if they were an integer.
ARITHMETIC = ("binary_op", "unary_op", "ternary_op", "create_fma")


def from_floats(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    if dtype != tl.bfloat16:
        return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)
    bits = values.astype(np.float32).view(np.uint32)
    nearest_even = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16  # the interpreter's own cast truncates
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16), dtype)


def _is_bf16(value: Any) -> bool:
    return type(value) is TensorHandle and value.dtype.scalar.name == "bf16"


def _widen(value: Any) -> Any:
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if _is_bf16(value) else value


def _in_fp32(method: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def compute(builder: InterpreterBuilder, *args: Any) -> TensorHandle:
        if not any(map(_is_bf16, args)):
            return method(builder, *args)
        result = method(builder, *map(_widen, args))
        if result.data.dtype == np.bool_:
            return TensorHandle(result.data, tl.int1)
        return from_floats(result.data, tl.bfloat16)

    return compute


def _cast(method: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def cast(builder: InterpreterBuilder, value: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        value = _widen(value)
        return from_floats(value.data, tl.bfloat16) if dtype.scalar.is_bf16() else method(builder, value, dtype)

    return cast


def _reduce(method: Callable[..., tuple]) -> Callable[..., tuple]:
    def apply(reduction: object, inputs: tuple) -> tuple:
        if not _is_bf16(inputs[0].handle):
            return method(reduction, inputs)
        results = method(reduction, (inputs[0].to(tl.float32), *inputs[1:]))
        first, *rest = results if isinstance(results, list | tuple) else [results]
        return first.to(tl.bfloat16), *rest

    return apply


def _argument(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A float argument is an fp32 on a GPU. Left as a Python number, it would take its partner's precision."""

    def to_triton(value: Any) -> Any:
        if isinstance(value, bool | float):
            dtype = tl.int1 if isinstance(value, bool) else tl.float32
            return tl.tensor(from_floats(np.array([value]), dtype), dtype)
        return convert(value)

    return to_triton


def _libdevice(function: Callable[..., np.ndarray], first: tl.tensor, *rest: Any) -> tl.tensor:
    if first.dtype not in (tl.float32, tl.float64):
        raise TypeError(f"libdevice takes fp32 or fp64, not {first.dtype}")
    values = function(*(x.handle.data if isinstance(x, tl.tensor) else x for x in (first, *rest)))
    return tl.tensor(from_floats(values, first.dtype), first.type)


def install() -> None:
    builder, dot = InterpreterBuilder, InterpreterBuilder.create_dot
    for name in ARITHMETIC:
        setattr(builder, name, _in_fp32(getattr(builder, name)))
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widen(a), _widen(b), *rest)
    builder.cast_impl = _cast(builder.cast_impl)
    builder.get_bf16 = lambda self, value: from_floats(np.array([value]), tl.bfloat16)
    for operation in (interpreter.ReduceOps, interpreter.ScanOps):
        operation.apply_impl = _reduce(operation.apply_impl)
    for name, function in LIBDEVICE.items():
        for module in (libdevice, cuda_libdevice):
            setattr(module, name, partial(_libdevice, function))
    interpreter._implicit_cvt = _argument(interpreter._implicit_cvt)
    # As in a compiled kernel, integers wrap unchecked.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
