"""From what the user gave, in a file or as keywords, to the method's checked config."""

import difflib
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args, get_origin

from pydantic import TypeAdapter, ValidationError, create_model

from binac_fast.config import Config, Objects, expanded, flag, read_settings, short_name
from binac_fast.config.code import is_own
from binac_fast.config.fields import Named, listed
from binac_fast.config.trl import trl_advice
from binac_fast.errors import UserError
from binac_fast.methods import METHODS, config_class, method_class
from binac_fast.runs.objects import with_named_objects
from binac_fast.tasks import is_multi_turn, own_task, task_defaults, with_own_task

ALTERNATIVES = (("steps", "epochs"), ("warmup_steps", "warmup_ratio"))  # two ways to say one thing
EMPTY: dict[str, Any] = {"report_to": (["none"], []), "reward": (["task"], []), "judge_url": ("none", None)}


def given_settings(file: str | os.PathLike[str] | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """What the user asks for. The keywords outrank the file."""
    layers = read_settings(file) if file else {}, keywords
    for layer in layers:
        for first, second in ALTERNATIVES:
            if layer.get(first) and layer.get(second):
                raise UserError(f"give {flag(first)} or {flag(second)}, not both")
    return normalised(overlaid(*layers))


def overlaid(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """`upper` outranks `lower`, also where it says the same thing the other way."""
    said = {name for name, value in upper.items() if value or name == "steps"}
    replaced = {name for pair in ALTERNATIVES if said.intersection(pair) for name in pair}
    return {name: value for name, value in lower.items() if name not in replaced} | dict(upper)


def normalised(given: Mapping[str, Any], *own: type[Config]) -> dict[str, Any]:
    """As flags would give them through a shell: ~ is the home folder, and one value is a list of one."""
    kinds = [*map(config_class, METHODS), *own]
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
        values = [single(name, item) for item in (value if isinstance(value, list | tuple | set) else [value])]
        if name == "target_modules":  # PEFT keeps them in a set
            return None if values == ["all-linear"] else sorted(values, key=str)
        return values

    unset = [name for name in ("method", "task") if given.get(name) is None]
    settings = with_named_objects({name: whole(name, value) for name, value in given.items() if name not in unset})
    return settings | {name: empty for name, (word, empty) in EMPTY.items() if settings.get(name) == word}


def settings_class(method: str, task: str | None = None) -> type[Config]:
    """The method's settings, with those of a task from outside the package."""
    kind = config_class(method)
    if task is None or not is_own(task) or (extra := own_task(task).kind.Config) is Config:
        return kind
    if shared := (kind.model_fields.keys() & extra.model_fields.keys()) - Config.model_fields.keys():
        raise UserError(f"the task {short_name(task)} and the method {short_name(method)} both define {min(shared)}")
    return extra if kind is Config else create_model(kind.__name__, __base__=(kind, extra))


def default_settings(given: Mapping[str, Any], device: str) -> dict[str, Any]:
    """The task that `given` implies, and the task's defaults over the device's. The method's own come last."""
    method = _method(given)
    task = given.get("task") or _implied_task(given, device)
    kind = settings_class(method, task)
    defaults = (kind.CPU if device == "cpu" else {}) | task_defaults(task, device, method)
    defaults = {name: value for name, value in defaults.items() if name in kind.model_fields}
    if given.get("rollout_server"):
        # A server's default log-probs are right at temperature 1 only, which is every method's general default.
        defaults = {name: value for name, value in defaults.items() if not name.endswith("temperature")}
        defaults |= {"adapter_scope": "all", "max_staleness": 0}
    return defaults | {"task": task} | ({"adapter_scope": "all"} if given.get("raw_prompts") else {})


def make_config(given: Mapping[str, Any]) -> Config:
    """What is not given comes from the task's defaults, then the device's, then the method's."""
    from binac_fast.model.runtime import choose_device, default_dtype

    given = normalised(given)
    kind = settings_class(_method(given), given.get("task"))
    given = normalised(given, kind)
    if unknown := [name for name in given if name not in kind.model_fields]:
        raise UserError(". ".join(_unknown(name, kind) for name in unknown))
    device = given.get("device") or choose_device(None)
    defaults = default_settings(given, device)
    _require_playable(defaults["task"], given)
    dtype = given.get("dtype") or default_dtype(device, given.get("kernels", "auto"))
    resolved = {"device": device, "dtype": dtype, "task": defaults["task"]}
    try:
        objects = Objects({(k, str(v)): v.value for k in given for v in listed(given[k]) if isinstance(v, Named)})
        return with_own_task(kind.model_validate(overlaid(defaults, given) | resolved).with_objects(objects))
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            raise UserError(f"give {flag(str(problem['loc'][0]))}, which has no default") from None
        where = f"{flag(str(problem['loc'][0]))} {problem['input']!r}: " if problem["loc"] else ""
        raise UserError(f"{where}{message}") from None


def _method(given: Mapping[str, Any]) -> str:
    return given.get("method", "binac")


def _implied_task(given: Mapping[str, Any], device: str) -> str:
    if given.get("env"):
        return "interactive"
    if given.get("data") or given.get("eval_data"):
        return "custom"
    if device == "cpu" and _method(given) == "binac" and not (given.get("model") or given.get("reward")):
        return "files"  # the demonstration, which is made for the CPU's default model
    return config_class(_method(given)).model_fields["task"].default


def _require_playable(task: str, given: Mapping[str, Any]) -> None:
    if given.get("env") and task != "interactive":
        raise UserError(f"--env goes with --task interactive, not {task}; give its problems with --data")
    if not is_multi_turn(task):
        return
    if not method_class(method := _method(given)).multi_turn:
        able = " or ".join(name for name in METHODS if method_class(name).multi_turn)
        raise UserError(f"the task {task} takes several turns, and --method {method} plays one; use --method {able}")
    if given.get("reward"):
        raise UserError(f"the task {task} takes no --reward: its environment gives the rewards")


def _unknown(name: str, kind: type[Config]) -> str:
    if owners := [method for method in METHODS if name in config_class(method).model_fields]:
        return f"{flag(name)} is a setting of --method {' or '.join(owners)} only"
    if name == "callbacks":
        return "callbacks are for training, and are given in Python"
    if advice := trl_advice(name):
        return f"unknown setting {name!r}, which is TRL's or PEFT's: {advice}"
    close = difflib.get_close_matches(name, kind.model_fields, n=1)
    return f"unknown setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
