"""The settings in --help: those that suit the command, with the defaults that its other flags lead to."""

import argparse
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic.fields import FieldInfo

from binac_fast.cli.flags import options_of
from binac_fast.cli.groups import LISTED, is_listed, shared_settings
from binac_fast.config import Config, flag
from binac_fast.config.code import short_name
from binac_fast.config.fields import mark
from binac_fast.methods import METHODS, config_class
from binac_fast.runs.settings import default_settings, given_settings, settings_class
from binac_fast.tasks import TASKS

# The defaults depend on these.
DECIDING = ("model", "method", "task", "data", "eval_data", "reward", "env", "device", "rollout_server")
CHOICES = {"method": METHODS, "task": TASKS}
METAVARS = {"method": "NAME", "task": "NAME", "model": "NAME", "out": "FOLDER"}
WIDTH = 76  # of a paragraph, which argparse then indents


def list_settings(parser: argparse.ArgumentParser, command: str, arguments: Sequence[str]) -> None:
    given, patterns = _deciding(arguments), LISTED[command]
    method = given.get("method", Config.model_fields["method"].default)
    devices = [given["device"]] if given.get("device") else ["cuda", "cpu"]
    defaults = [default_settings(given, device) for device in devices]
    task = defaults[0]["task"]
    fields = settings_class(method, task).model_fields
    if command == "train":
        tasks = ", on a CPU ".join(dict.fromkeys(short_name(table["task"]) for table in defaults))
        note = (
            f"The defaults in brackets are those of --method {short_name(method)} and "
            f"--task {tasks}; for another's, give its flag beside --help."
        )
    else:
        note, defaults = "A setting that is not given is the run's own, or without a run that of `binac train`.", []
    parser.description = f"{parser.description}\n\n{textwrap.fill(note, WIDTH + 2)}"
    parser.add_argument("--config", metavar="FILE.toml", help="settings under the flags' names; flags outrank them")

    groups: dict[str, list[str]] = {}
    for heading, name in shared_settings():
        groups.setdefault(heading, []).extend([name] * is_listed(name, patterns))
    groups[f"--method {short_name(method)}"] = _own(
        fields, patterns if method in METHODS and task in TASKS else LISTED["train"]
    )
    for heading, names in groups.items():
        group = parser.add_argument_group(heading)
        for name in names:
            text = _description(name, fields[name]) + _default(name, fields[name], defaults)
            group.add_argument(flag(name), help=text.replace("%", "%%"), **_options(name, fields[name]))
    parser.add_argument_group("other methods (--method NAME --help describes their flags)", _others(method, patterns))


def _deciding(arguments: Sequence[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("config", *DECIDING):
        parser.add_argument(flag(name), nargs="?")
    flags = {name: value for name, value in vars(parser.parse_known_args(arguments)[0]).items() if value}
    return given_settings(flags.pop("config", None), flags)


def _own(fields: Iterable[str], patterns: tuple[str, ...]) -> list[str]:
    return [name for name in fields if name not in Config.model_fields and is_listed(name, patterns)]


def _others(chosen: str, patterns: tuple[str, ...]) -> str:
    names = {method: _own(config_class(method).model_fields, patterns) for method in METHODS if method != chosen}
    lines = [f"{method}: {' '.join(map(flag, own))}" for method, own in names.items() if own]
    return "\n".join(textwrap.fill(line, WIDTH, subsequent_indent="  ", break_on_hyphens=False) for line in lines)


def _options(name: str, field: FieldInfo) -> dict[str, Any]:
    options = options_of(field)
    if options.get("metavar") == "TEXT":
        options["metavar"] = "PATH" if mark(field, "path") else METAVARS.get(name, "TEXT")
    return options


def _description(name: str, field: FieldInfo) -> str:
    return (field.description or "") + (f"; built in: {', '.join(CHOICES[name])}" if name in CHOICES else "")


def _default(name: str, field: FieldInfo, defaults: Sequence[Mapping[str, Any]]) -> str:
    """`defaults` are those on a GPU and on a CPU, or on the one device that was named."""
    if name == "device" or field.is_required():
        return ""
    usual = field.get_default(call_default_factory=True, validated_data={})
    shown = list(dict.fromkeys(_shown(table.get(name, usual)) for table in defaults))
    return f" [{'; on a CPU '.join(value or 'none' for value in shown)}]" if any(shown) else ""


def _shown(value: Any) -> str:
    """Empty for a setting that is off or unset."""
    if value is None or value is False or value in ([], {}):
        return ""
    if value is True:
        return "on"
    if isinstance(value, list):
        return " ".join(map(_shown, value))
    return repr(value) if isinstance(value, str) and len(value.split()) != 1 else str(value)
