"""What a setting is made of."""

import os
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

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


def setting(default: Any, description: str, *, path: bool = False) -> Any:
    """A `path` is stored absolute, so that the run opens from any directory."""
    return Field(default, description=description, json_schema_extra={"path": path})


def expanded(path: str | os.PathLike[str]) -> str:
    """With ~ as a shell reads it."""
    return os.path.expanduser(path)  # noqa: PTH111 (Path's raises for an unknown user, and rewrites the rest)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
