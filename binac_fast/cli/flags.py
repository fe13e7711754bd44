"""Command-line flags and their help, derived from the config classes."""

import argparse
import json
import types
import typing
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

from binac_fast.config import Config, flag
from binac_fast.methods import METHODS, method_class
from binac_fast.tasks import TASKS

CHOICES = {"method": METHODS, "task": TASKS}


def add_settings(parser: argparse.ArgumentParser) -> None:
    """A flag that is not given stays out of the namespace, so a config file or a stored run can supply it."""
    parser.add_argument("--config", metavar="FILE.toml", help="settings under the flags' names; flags outrank them")
    kinds = {name: method_class(name).Config for name in METHODS}
    groups = {"": parser.add_argument_group("settings (the generated tasks bring defaults of their own)")}
    for name in dict.fromkeys(name for kind in kinds.values() for name in kind.model_fields):
        owners = {method: kind for method, kind in kinds.items() if name in kind.model_fields}
        title = "" if name in Config.model_fields else f"--method {', '.join(owners)}"
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        field = (Config if name in Config.model_fields else next(iter(owners.values()))).model_fields[name]
        options: dict[str, Any] = {"choices": CHOICES[name]} if name in CHOICES else _options(field)
        text = _help(name, owners).replace("%", "%%")
        groups[title].add_argument(flag(name), default=argparse.SUPPRESS, help=text, **options)


def _options(field: FieldInfo) -> dict[str, Any]:
    kind = next(_alternatives(field.annotation))
    options: dict[str, Any] = {}
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if typing.get_origin(kind) is dict:
        return {"type": _json, "metavar": "JSON"}
    if typing.get_origin(kind) is list:
        kind, options = typing.get_args(kind)[0], {"action": "extend", "nargs": "+"}
    if typing.get_origin(kind) is typing.Literal:
        return options | {"choices": typing.get_args(kind)}
    return options | {"type": kind, "metavar": {int: "N", float: "X", str: "TEXT"}[kind]}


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


def _help(name: str, owners: dict[str, type[Config]]) -> str:
    """What the setting is and its defaults, with each method's own where they differ."""

    def described(kind: type[Config]) -> tuple[str | None, str]:
        field = kind.model_fields[name]
        if field.default is None or field.default is False or field.default in ([], {}) or name == "device":
            return field.description, ""
        shown = repr(field.default) if name.endswith("template") else str(field.default)
        return field.description, shown + (f", on a CPU {kind.CPU[name]}" if name in kind.CPU else "")

    each = {method: described(kind) for method, kind in owners.items()}
    if len({description for description, _ in each.values()}) > 1:
        return "; ".join(f"{method}: {text}" + f" [{shown}]" * bool(shown) for method, (text, shown) in each.items())
    description, usual = described(Config if name in Config.model_fields else next(iter(owners.values())))
    defaults = [usual] + [f"{method} {shown}" for method, (_, shown) in each.items() if shown != usual]
    return f"{description} [{'; '.join(defaults)}]" if usual else str(description)
