"""The process that runs the reply's code and answers the checker's requests. Nothing that it says is trusted."""

import io
import json
import marshal
import operator
import pickle
import sys
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import IO, Any

from .values import encode, lineage

SCALING = ("mul", "truediv", "pow")
OPERATORS = (*SCALING, "add", "sub", "floordiv", "mod", "matmul", "and", "or", "xor", "neg", "lt", "le", "gt", "ge")


def new_namespace() -> dict[str, Any]:
    """Both processes run their code in a module of this name, so pickle finds the set-up's classes in each."""
    sys.modules["solution"] = ModuleType("solution")
    return vars(sys.modules["solution"])


def rebuild_function(code: bytes, defaults: tuple[Any, ...] | None, cells: list[Any]) -> FunctionType:
    return FunctionType(marshal.loads(code), {"__name__": "solution"}, None, defaults, tuple(map(CellType, cells)))


def set_globals(function: FunctionType, names: dict[str, Any]) -> None:
    function.__globals__.update(names)


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    namespace = new_namespace()
    objects: dict[int, Any] = {}

    def refer(value: Any) -> int:
        objects[id(value)] = value
        return id(value)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return objects[number]

    operations: dict[str, Callable[..., Any]] = {
        "run": lambda code: exec(compile(code, "solution.py", "exec", dont_inherit=True), namespace),
        "name": lambda name: eval(name, namespace),
        "call": lambda function, arguments, keywords: (function(*arguments, **keywords), arguments),
        **{name: getattr(operator, f"__{name}__") for name in ("eq", "getitem", "setitem", *OPERATORS)},
        **{f.__name__: f for f in (getattr, setattr, isinstance, bool, len, iter, next, vars, repr, str)},
    }
    output = sys.stdout
    while True:
        request = pickle.load(requests)  # wrapped, so that a failure to rebuild it leaves the stream in step
        try:
            operation, arguments = Unpickler(io.BytesIO(request)).load()
            reply = ["value", encode(operations[operation](*arguments), refer)]
        except Exception as error:
            reply = ["error", [lineage(type(error)), str(error)]]
        output.flush()
        replies.write(json.dumps(reply).encode() + b"\n")
        replies.flush()
