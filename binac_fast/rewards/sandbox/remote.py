"""The checker's view of the solution: requests go out as pickles, and only plain data comes back."""

import dis
import io
import json
import marshal
import pickle
import reprlib
from collections.abc import Callable
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

from .solution import OPERATORS, SCALING, rebuild_function, set_globals
from .values import decode, exception_class

_MAX_REPLY_BYTES = 64 << 20


class Lost(BaseException):
    """The solution has died or answered nonsense."""


class Solution:
    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests, self._replies = requests, replies
        self._objects: dict[int, Remote] = {}
        self.lost = False  # outlasts a test that swallows every exception
        self.returned: list[Any] = []  # the last call's result, if there was one

    def ask(self, operation: str, *arguments: Any) -> Any:
        request = io.BytesIO()
        _Pickler(request).dump((operation, arguments))
        try:
            self._requests.write(pickle.dumps(request.getvalue()))
            self._requests.flush()
            status, data = json.loads(self._replies.readline(_MAX_REPLY_BYTES))
            if status == "value":
                return decode(data, lambda number: self._objects.setdefault(number, Remote(self, number)))
            error = _exception(operation, exception_class(*data[0]), data[1])
        except Exception:
            self.lost = True
            raise Lost from None
        raise error


def _exception(operation: str, kind: type[Exception], message: str) -> Exception:
    # A StopIteration from a call would end `all(map(...))` early, and so pass it.
    if issubclass(kind, StopIteration) and operation != "next":
        kind = RuntimeError
    error = kind.__new__(kind)  # the Unicode errors' constructors want more than a message
    error.args = (str(message),)
    if isinstance(error, SyntaxError):  # it prints this, not its arguments
        error.msg = str(message)
    return error


class Remote:
    """An object that lives in the solution. A plain value may scale it, and cannot be compared with it."""

    __slots__ = ("__number__", "__solution__")

    def __init__(self, solution: Solution, number: int) -> None:
        object.__setattr__(self, "__solution__", solution)
        object.__setattr__(self, "__number__", number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, edited = self.__solution__.ask("call", self, arguments, keywords)
        for argument, copy in zip(arguments, edited, strict=True):  # the test sees what was done to them in place
            if type(argument) is type(copy) and isinstance(argument, list | dict | set) and argument != copy:
                argument.clear()
                (argument.extend if isinstance(argument, list) else argument.update)(copy)
        self.__solution__.returned = [result]
        return result

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Remote):
            return self.__solution__.ask("eq", self, other) is True
        return type(other).__module__ == "solution" and self.__solution__.ask("vars", self) == vars(other)

    def __hash__(self) -> int:
        return 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # protocols such as numpy's would hand it the comparison
            raise AttributeError(name)
        return self.__solution__.ask("getattr", self, name)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Remote) and self.__solution__.ask("isinstance", value, self) is True

    def __repr__(self) -> str:
        return reprlib.repr(self.__solution__.ask("repr", self)).strip("'")


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    """The solution must not get to say how its object relates to an expected value, as in `abs(f() - 3) < 1`."""

    def method(self: Remote, *others: Any) -> Any:
        among_objects = bool(others) and isinstance(others[0], Remote)
        if others and not among_objects and name not in SCALING:
            return NotImplemented
        result = self.__solution__.ask(name, *((*others, self) if reflected else (self, *others)))
        return result if among_objects or isinstance(result, Remote) else NotImplemented

    return method


for _name in ("setattr", "getitem", "setitem", "str", "bool", "len", "iter", "next"):
    setattr(Remote, f"__{_name}__", lambda self, *others, name=_name: self.__solution__.ask(name, self, *others))
for _name in OPERATORS:
    setattr(Remote, f"__{_name}__", _operator(_name))
for _name in SCALING:
    setattr(Remote, f"__r{_name}__", _operator(_name, reflected=True))


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        return value.__number__ if isinstance(value, Remote) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return import_module, (value.__name__,)
        if not isinstance(value, FunctionType) or value.__module__ != "solution":
            return NotImplemented
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        used = {name: value.__globals__[name] for name in _globals_read(value.__code__) & value.__globals__.keys()}
        arguments = marshal.dumps(value.__code__), value.__defaults__, cells
        return rebuild_function, arguments, used, None, None, set_globals


def _globals_read(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names.union(*(_globals_read(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
