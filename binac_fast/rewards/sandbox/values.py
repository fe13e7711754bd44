"""Values on their way from the solution to the checker, as JSON that can only describe plain data.

A subclass arrives as its base class, so no method of the solution's (an `__eq__` that always agrees) comes along.
"""

import builtins
import sys
from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, cast

_KINDS = (Counter, OrderedDict, dict, list, tuple, set, frozenset, deque, bytes, bytearray)
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in _KINDS}
# Class -> its module, and the arguments that rebuild an instance.
_RECORDS: dict[str, tuple[str, Callable[[Any], tuple[Any, ...]]]] = {
    "complex": ("builtins", lambda z: (z.real, z.imag)),
    "range": ("builtins", lambda r: (r.start, r.stop, r.step)),
    "Fraction": ("fractions", lambda q: (q.numerator, q.denominator)),
    "Decimal": ("decimal", lambda d: (str(d),)),
    "datetime": ("datetime", lambda t: (*t.timetuple()[:6], t.microsecond, t.tzinfo)),
    "date": ("datetime", lambda d: (d.year, d.month, d.day)),
    "time": ("datetime", lambda t: (t.hour, t.minute, t.second, t.microsecond, t.tzinfo)),
    "timedelta": ("datetime", lambda t: (t.days, t.seconds, t.microseconds)),
    "timezone": ("datetime", lambda zone: (zone.utcoffset(None),)),
    "array": ("array", lambda a: (a.typecode, a.tolist())),
}


def encode(value: Any, refer: Callable[[Any], int]) -> Any:
    """Describe a value as JSON. An object that is not plain data stays here, and `refer` gives a number for it."""
    if value is None or isinstance(value, int | float | str):
        return value
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        data = encode(value.tolist(), refer)
        return ["ndarray", [data]] if isinstance(value, numpy.ndarray) else data
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", [encode(tuple(items), refer) for items in (value._fields, value)]]
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [name, [encode(item, refer) for item in (value.items() if isinstance(value, dict) else value)]]
    for name, (module, arguments) in _RECORDS.items():
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return [name, [encode(item, refer) for item in arguments(value)]]
    if isinstance(value, type) and issubclass(value, Exception) and value.__module__ == "solution":
        return ["exception", [["list", lineage(value)]]]
    return ["object", [refer(value)]]


def decode(data: Any, stand_in: Callable[[int], Any]) -> Any:
    if data is None or isinstance(data, int | float | str):
        return data
    name, items = data[0], [decode(item, stand_in) for item in data[1]]
    if name == "object":
        return stand_in(int(items[0]))
    if name == "exception":
        own, base, *older = items[0]  # never a built-in class, with which a test would catch its own failure
        return exception_class(own, base, *older)
    if name == "ndarray":
        return import_module("numpy").array(items[0])
    if name == "namedtuple":
        return cast(Any, namedtuple)("Result", items[0], rename=True)(*items[1])
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](dict(items) if issubclass(_COLLECTIONS[name], dict) else items)
    return getattr(import_module(_RECORDS[name][0]), name)(*items)


def lineage(kind: type) -> list[str]:
    """The names of an exception's own classes, and last that of the nearest built-in one."""
    own = [base.__name__ for base in kind.__mro__ if issubclass(base, Exception) and base.__module__ == "solution"]
    return [*own, next(base.__name__ for base in kind.__mro__ if base.__module__ == "builtins")]


@cache
def exception_class(name: str, *ancestors: str) -> type[Exception]:
    """Make an empty stand-in for one of the solution's exception classes, with ancestors of the same names."""
    kind = type(name, (exception_class(*ancestors),), {}) if ancestors else getattr(builtins, name)
    return kind if issubclass(kind, Exception) else RuntimeError
