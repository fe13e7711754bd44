"""From what the user gave, in a file or as keywords, to the method's checked config."""

import difflib
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from binac_fast.config import Config, expanded, flag, read_settings
from binac_fast.errors import UserError
from binac_fast.methods import METHODS, method_class
from binac_fast.model.runtime import choose_device, default_dtype
from binac_fast.tasks import is_multi_turn, task_defaults


def given_settings(file: str | os.PathLike[str] | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """What the user asks for. The keywords outrank the file."""
    return normalised((read_settings(file) if file else {}) | dict(keywords))


def normalised(given: Mapping[str, Any]) -> dict[str, Any]:
    """As flags would give them through a shell: ~ is the home folder, and one value is a list of one."""
    kinds = [method_class(name).Config for name in METHODS]
    annotations = {name: field.annotation for kind in kinds for name, field in kind.model_fields.items()}
    paths = {"model", "out", "reward", "env", *(name for kind in kinds for name in kind.paths())}

    def single(name: str, value: Any) -> Any:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if annotations.get(name) is bool:
            with suppress(ValidationError):
                return TypeAdapter(bool).validate_python(value)
        return expanded(value) if name in paths and isinstance(value, str) else value

    def whole(name: str, value: Any) -> Any:
        kind = annotations.get(name)
        if value is None or list not in map(get_origin, (kind, *get_args(kind))):
            return single(name, value)
        return [single(name, item) for item in (value if isinstance(value, list | tuple) else [value])]

    return {name: whole(name, value) for name, value in given.items()}


def make_config(given: Mapping[str, Any]) -> Config:
    """What is not given comes from the task's defaults, then the device's, then the method's."""
    given = normalised(given)
    kind = method_class(given.get("method", "binac")).Config
    for name in given.keys() - kind.model_fields.keys():
        raise UserError(_unknown(name, kind))
    device = choose_device(given.get("device"))
    implied = "interactive" if given.get("env") else "custom" if given.get("data") or given.get("eval_data") else None
    task = given.get("task") or implied or kind.model_fields["task"].default
    _require_playable(task, given)
    defaults = (kind.CPU if device == "cpu" else {}) | task_defaults(task, device, given.get("method", "binac"))
    defaults = {name: value for name, value in defaults.items() if name in kind.model_fields}
    if given.get("rollout_server"):
        # A server's default log-probs are right at temperature 1 only, which is every method's general default.
        defaults = {name: value for name, value in defaults.items() if not name.endswith("temperature")}
        defaults["adapter_scope"] = "all"
    resolved = {"device": device, "dtype": given.get("dtype") or default_dtype(device), "task": task}
    try:
        return kind.model_validate(defaults | given | resolved)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        where = f"{flag(str(problem['loc'][0]))} {problem['input']!r}: " if problem["loc"] else ""
        raise UserError(f"{where}{message}") from None


def _require_playable(task: str, given: Mapping[str, Any]) -> None:
    if given.get("env") and task != "interactive":
        raise UserError(f"--env goes with --task interactive, not {task}; give its problems with --data")
    if not is_multi_turn(task):
        return
    if not method_class(method := given.get("method", "binac")).multi_turn:
        able = " or ".join(name for name in METHODS if method_class(name).multi_turn)
        raise UserError(f"the task {task} takes several turns, and --method {method} plays one; use --method {able}")
    if given.get("reward"):
        raise UserError(f"the task {task} takes no --reward: its environment gives the rewards")


def _unknown(name: str, kind: type[Config]) -> str:
    if owners := [method for method in METHODS if name in method_class(method).Config.model_fields]:
        return f"{flag(name)} is a setting of --method {' or '.join(owners)} only"
    close = difflib.get_close_matches(name, kind.model_fields, n=1)
    return f"unknown setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
