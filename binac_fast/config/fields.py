"""What a setting is made of."""

import os
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field
from pydantic.fields import FieldInfo

from binac_fast.problem import Messages

Count = Annotated[int, Field(ge=1, lt=2**62)]
Size = Annotated[int, Field(ge=0, lt=2**62)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Length = Callable[[str | Messages], int]


class Named(str):
    """A setting's text, with the object that it stands for. A copy or a stored run has the text alone."""

    value: Any

    def __new__(cls, text: str, value: Any) -> "Named":
        named = super().__new__(cls, text)
        named.value = value
        return named

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def setting(default: Any, description: str, *, path: bool = False, public: bool | None = None) -> Any:
    """A field of a `Config`.

    A `path` is stored absolute, so that the run opens from any directory. Only a `public` setting appears in an export,
    a report or a tracker. Unless they are paths, binac-fast's settings are public by default, and a user's are not.
    """
    marks: dict[str, Any] = {"path": path} | ({} if public is None else {"public": public})
    return Field(default, description=description, json_schema_extra=marks)


def mark(field: FieldInfo, name: str) -> Any:
    """The `path` or `public` that `setting` was given, or None."""
    return field.json_schema_extra.get(name) if isinstance(field.json_schema_extra, dict) else None


def listed(value: Any) -> list[Any]:
    """The values of a setting that may hold one or several."""
    return value if isinstance(value, list) else [value]


def expanded(path: str | os.PathLike[str]) -> str:
    """With ~ as a shell reads it."""
    return os.path.expanduser(path)  # noqa: PTH111 (Path's raises for an unknown user, and rewrites the rest)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
