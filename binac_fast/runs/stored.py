"""Opening an earlier run, to resume it or to use its adapters: which of its settings may change."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from binac_fast.config import Config, expanded, flag, short_name
from binac_fast.config.code import is_object, is_own
from binac_fast.config.fields import listed
from binac_fast.config.public import WITHHELD
from binac_fast.errors import UserError
from binac_fast.model.loading import locate
from binac_fast.model.runtime import choose_device
from binac_fast.runs.checkpoint import Checkpoint, State, last_whole, require_adapters
from binac_fast.runs.export import StoredAdapter
from binac_fast.runs.files import read_json
from binac_fast.runs.folder import never_saved
from binac_fast.runs.origin import CODE, STARTS, Origin, content, same_code
from binac_fast.runs.settings import make_config, normalised, overlaid, settings_class
from binac_fast.runs.state import Damaged, checkpoints, read_as
from binac_fast.runs.trust import require_trust, require_trusted_classes
from binac_fast.tasks import task_defaults

# These say what the adapters are, so another value would make them meaningless or be ignored.
OF_THE_ADAPTERS = {"model", "method", "lora_rank", "lora_alpha", "target_modules", "adapter_scope", "critic", *STARTS}
# Never stored, and never taken from a run: they belong to one invocation, and to its user.
OF_ONE_START = {"out", "resume", "device", "unsafe_code", "trust_run", "accept_changed_data"}
# These change neither what is learned nor what the logged numbers mean. Moved data is checked by its content.
FREE_ON_RESUME = {
    *("steps", "epochs", "token_budget", "patience", "eval_every", "eval_every_tokens"),
    *("save_every", "keep_checkpoints", "report_to", *OF_ONE_START),
    *("dtype", "kernels", "cache_tokens", "micro_batch_tokens", "decode_rows", "rollout_server"),
    *("max_staleness", "draft_tokens"),
    *("judge_url", "judge_timeout", "judge_retries", "judge_concurrency", "judge_max_tokens"),
    *("data", "eval_data", "triples_file", "accuracy_reward", "accuracy_threshold"),
}
OF_THE_READING = {"column", "raw_prompts"}  # free under --accept-changed-data
OF_THE_TASK = {
    *("task", "data", "eval_data", "eval_split", "env", *OF_THE_READING),
    *("reward", "reward_weights", "accuracy_reward", "accuracy_threshold"),
    *("max_new_tokens", "max_prompt_tokens", "max_feedback_tokens", "max_diagnostic_tokens"),
}
# What a run from before these settings did.
EARLIER = {
    **{"target_modules": None, "top_p": 1.0, "top_k": 0, "warmup_ratio": 0.0, "max_staleness": 0},
    "raw_prompts": False,
}
EARLIER_BY_METHOD = {"binac": {"critique_on": "all", "revision_context": "attempt", "distill_weight": 0.0}}


def storable(config: Config) -> dict[str, Any]:
    return _portable(config.model_dump(mode="json", exclude=OF_ONE_START), type(config))


def fresh_config(given: Mapping[str, Any]) -> Config:
    """A starting adapter's rank, alpha and scope take the place of the defaults."""
    for folder in filter(None, make_config(given).starting_adapters().values()):
        stored = StoredAdapter(Path(folder))
        given = {"lora_rank": stored.rank, "lora_alpha": stored.alpha, "adapter_scope": stored.scope, **given}
    return make_config(given)


def resumable(run: Path) -> Checkpoint | None:
    """The last checkpoint. None for a run that ended before its first."""
    paths = list(checkpoints(run).values())
    if not paths:
        if not never_saved(run):
            raise UserError(f"cannot resume: {run} holds no checkpoint")
        return None
    try:
        return Checkpoint(paths[-1]).require_whole()
    except Damaged as error:
        way_on = f"no checkpoint is whole, but --init-adapter {run / 'adapters/actor'} can start a new run"
        if whole := last_whole(run):
            later = " and ".join(map(str, paths[paths.index(whole) + 1 :]))
            way_on = f"remove {later}, and --resume continues from {whole}"
        raise UserError(f"the last checkpoint is damaged ({error}); {way_on}") from None


def resumed_config(run: Path, state: State, given: Mapping[str, Any]) -> Config:
    stored = _settings(state.config, run)
    require_trusted_classes(stored, given, state.origin.signatures, run)
    free = FREE_ON_RESUME | (OF_THE_READING if given.get("accept_changed_data") else set())
    config = _overlay(stored, state.origin, given, stored.keys() - free, "resume")
    if not config.epochs:  # their steps are not known yet
        require_steps_left(config, state)
    require_trust(config, given, state.origin.signatures, run, writing=True)
    return config


def require_steps_left(config: Config, state: State) -> None:
    if config.steps < state.progress.step:
        asked = f"--epochs {config.epochs:g}, or {config.steps} steps" if config.epochs else f"--steps {config.steps}"
        raise UserError(f"cannot resume with {asked}: the run is at step {state.progress.step}")


def same_task(task: str, stored: Mapping[str, Any], origin: Origin) -> bool:
    return same_code("task", _absolute_code(task), stored["task"], origin)


def open_trained(path: Path, given: Mapping[str, Any], *, reads_data: bool = True) -> tuple[Config, dict[str, Path]]:
    """The config and the adapters' folders of a run or of one of its checkpoints."""
    try:
        stored, origin = read_trained(path)
        require_trusted_classes(stored, given, origin.signatures, run_of(path))
        config = _config_for_use(stored, origin, given, reads_data)
        require_trust(config, given, origin.signatures, run_of(path), writing=False)
        adapters = {name: path / "adapters" / name for name in config.learning_rates()}
        require_adapters(adapters.values())
    except Damaged as error:
        whole = last_whole(run_of(path))
        raise UserError(f"{error}; the last whole checkpoint is {whole}" if whole else str(error)) from None
    return config, adapters


def read_trained(path: Path) -> tuple[dict[str, Any], Origin]:
    if (path / "state.json").is_file():
        state = Checkpoint(path).state
        return _settings(state.config, path), state.origin
    if not ((path / "config.json").is_file() and (path / "adapters").is_dir()):
        raise UserError(f"{path} is neither a run's folder nor a checkpoint")
    file = path / "origin.json"
    origin = read_as(Origin, read_json(file), file) if file.exists() else Origin()
    return _settings(read_json(path / "config.json"), path), origin


def run_of(path: Path) -> Path:
    """The run's folder, given that or one of its checkpoints."""
    whole = path.resolve()
    return whole.parents[1] if whole.parent.name == "checkpoints" and (path / "state.json").is_file() else path


def _settings(stored: Mapping[str, Any], path: Path) -> dict[str, Any]:
    for name, kind in {"model": str, "method": str, "task": str, "eval_split": str, "eval_size": int}.items():
        if not isinstance(stored.get(name), kind):
            raise UserError(f"the settings stored in {path} have no valid {name}")
    earlier = EARLIER | EARLIER_BY_METHOD.get(stored["method"], {})
    if stored["method"] in ("sdpo", "golf", "fcp", "nlac") or stored.get("critique_on") == "unsolved":
        earlier["accuracy_threshold"] = 1.0
    return earlier | {name: value for name, value in stored.items() if name not in {*OF_ONE_START, "data_rules"}}


def _config_for_use(stored: Mapping[str, Any], origin: Origin, given: Mapping[str, Any], reads_data: bool) -> Config:
    if stored.get("reward") == WITHHELD and "reward" in given:  # it is the run's again, so its threshold holds
        stored = {**stored, "reward": given["reward"]}
    outdated = {"rollout_server", "kernels", "cache_tokens", "micro_batch_tokens", "decode_rows", "triples_file"}
    outdated |= {name for name, value in stored.items() if value == WITHHELD}
    if not (same := same_task(given.get("task") or stored["task"], stored, origin)):
        outdated |= OF_THE_TASK | (_of_the_task(stored, given) - OF_THE_ADAPTERS)
    if given.get("eval_data"):  # the validation split would not read it
        outdated |= {"eval_split"} if given.get("eval_split") == "validation" else {"eval_split", "data"}
    if not reads_data:
        outdated |= {"data", "eval_data"}
    if not (rewards := given.get("reward", None if "reward" in outdated else stored.get("reward"))):
        outdated.add("reward_weights")
    chosen = _functions(stored.get("accuracy_reward") or stored.get("reward"))  # what the threshold was meant for
    another = given.get("accuracy_reward") and _functions(given["accuracy_reward"]) != chosen
    if another or not chosen <= _functions(rewards):
        outdated |= {"accuracy_reward", "accuracy_threshold"}
    config = _overlay({k: v for k, v in stored.items() if k not in outdated}, origin, given, OF_THE_ADAPTERS, "use")
    aside = stored["eval_size"] if stored["eval_split"] == "validation" else 0
    if config.eval_split == "validation" and same and config.eval_size > aside:
        raise UserError(
            f"this run set {aside} problems aside for validation and trained on the rest; use the test split"
        )
    return config


def _functions(rewards: Any) -> set[str]:
    """Their names. No reward stands for the task's own."""
    return {short_name(str(reward)) for reward in listed(rewards or "")}


def _of_the_task(stored: Mapping[str, Any], given: Mapping[str, Any]) -> set[str]:
    """The settings that the run has from its task, and that would not suit another."""
    if is_own(stored["task"]):  # it is not imported, as it is not needed
        return stored.keys() - settings_class(given.get("method", stored["method"])).model_fields.keys()
    tables = (task_defaults(stored["task"], device, stored["method"]) for device in ("cpu", "cuda"))
    return {name for table in tables for name, value in table.items() if stored.get(name) == value}


def _overlay(stored: Mapping[str, Any], origin: Origin, given: Mapping[str, Any], fixed: set[str], verb: str) -> Config:
    chosen = {"task": None, **stored, **given}
    kind = settings_class(chosen["method"], chosen["task"])
    for name, value in _portable(normalised(given, kind), kind).items():
        if name in fixed and name in stored and not _same(name, value, stored[name], kind, origin):
            trained = "without it" if stored[name] is None else f"with {stored[name]}"
            raise UserError(f"cannot {verb} this run with {flag(name)} {value}: it was trained {trained}")
    # Until runs stored their precision, it followed from the device.
    dtype = "bfloat16" if choose_device(given.get("device")) == "cuda" else "float32"
    return make_config(overlaid({"dtype": dtype, **stored}, given))


def _same(name: str, value: Any, stored: Any, kind: type[Config], origin: Origin) -> bool:
    """A file may have moved. A model's weights are compared once they are at hand."""
    if value == stored:
        return True
    if name == "model":
        return origin.model is not None
    if name in CODE:
        return same_code(name, value, stored, origin)
    if name in STARTS:
        return None not in (found := content(name, value)) and found == origin.contents.get(name)
    with suppress(KeyError, ValidationError):  # a flag of an own method or task comes as text
        annotation: Any = kind.model_fields[name].annotation
        field = TypeAdapter(annotation)
        return field.dump_python(field.validate_python(value), mode="json") == stored
    return False


def _portable(settings: Mapping[str, Any], kind: type[Config]) -> dict[str, Any]:
    """With the model's full name and absolute paths."""
    result = {name: _absolute(v) if v and name in kind.paths() else v for name, v in settings.items()}
    result |= {name: os.path.realpath(str(settings[name])) for name in STARTS if settings.get(name)}  # it may be gone
    if "model" in settings:
        result["model"] = locate(str(settings["model"]))
    if isinstance(settings.get("reward"), list):
        result["reward"] = [_absolute_code(str(name)) for name in settings["reward"]]
    return result | {
        name: _absolute_code(str(settings[name])) for name in ("env", "method", "task") if settings.get(name)
    }


def _absolute_code(name: str) -> str:
    """Only FILE.py:NAME holds a path."""
    file, _, attribute = name.rpartition(":")
    return f"{_absolute(file)}:{attribute}" if file.endswith(".py") else name


def _absolute(name: Any) -> Any:
    if isinstance(name, list):
        return list(map(_absolute, name))
    path = expanded(str(name))
    return os.path.realpath(path) if not is_object(name) and os.access(path, os.F_OK) else name
