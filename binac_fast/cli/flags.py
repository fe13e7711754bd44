"""Command-line flags, derived from the config classes."""

import argparse
import json
import types
import typing
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

from binac_fast.config import flag
from binac_fast.methods import METHODS, config_class

METAVARS = {int: "N", float: "X", str: "TEXT"}


def accept_settings(parser: argparse.ArgumentParser) -> None:
    """Add every built-in setting's flag. One that is not given stays unset, so a file or a stored run can supply it."""
    parser.add_argument("--config")
    fields = {name: field for method in METHODS for name, field in config_class(method).model_fields.items()}
    for name, field in fields.items():
        parser.add_argument(flag(name), default=argparse.SUPPRESS, **options_of(field))


def options_of(field: FieldInfo) -> dict[str, Any]:
    """Return the field's options for `add_argument`. An unusual type stays text, which the config converts."""
    kind = next(_alternatives(field.annotation))
    options: dict[str, Any] = {}
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if typing.get_origin(kind) is dict:
        return {"type": _json, "metavar": "JSON"}
    if typing.get_origin(kind) is list:
        kind, options = next(_alternatives(typing.get_args(kind)[0])), {"action": "extend", "nargs": "+"}
    if typing.get_origin(kind) is typing.Literal:
        return options | {"choices": typing.get_args(kind)}
    kind = kind if kind in METAVARS else str
    return options | {"type": kind, "metavar": METAVARS[kind]}


def other_setting(option: str, words: list[str]) -> tuple[str, Any]:
    """Return the name and value for a flag that no built-in method has. It is a user's own setting, or a mistake."""
    name = option.removeprefix("--").replace("-", "_")
    if not words:
        return name.removeprefix("no_"), not name.startswith("no_")
    return name, words if len(words) > 1 else words[0]


def _alternatives(annotation: Any) -> Iterator[Any]:
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        yield from _alternatives(typing.get_args(annotation)[0])
    elif origin in (typing.Union, types.UnionType):
        for member in typing.get_args(annotation):
            yield from _alternatives(member)
    elif annotation is not type(None):
        yield annotation


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None
