"""Opening an earlier run, to resume it or to use its adapters: which of its settings may change."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from binac_fast.config import Config, flag
from binac_fast.errors import UserError
from binac_fast.methods import method_class
from binac_fast.model.loading import locate
from binac_fast.model.runtime import choose_device
from binac_fast.runs.checkpoint import Checkpoint, State, checkpoints
from binac_fast.runs.export import StoredAdapter
from binac_fast.runs.files import read_json
from binac_fast.runs.folder import LOCK, LOGS, read_log
from binac_fast.settings import make_config
from binac_fast.tasks import task_defaults

# These say what the adapters are, so another value would make them meaningless or be ignored.
OF_THE_ADAPTERS = {
    *("model", "method", "lora_rank", "lora_alpha", "adapter_scope", "critic"),
    *("init_adapter", "init_critic"),
}
# These change neither what is learned nor what the logged numbers mean. Moved data is checked by its content.
FREE_ON_RESUME = {
    *("steps", "token_budget", "patience", "eval_every", "eval_every_tokens"),
    *("out", "resume", "save_every", "keep_checkpoints", "report_to"),
    *("device", "dtype", "kernels", "cache_tokens", "micro_batch_tokens", "decode_rows", "rollout_server"),
    *("unsafe_code", "accuracy_reward"),
    *("judge_url", "judge_timeout", "judge_retries", "judge_concurrency", "data", "eval_data"),
}
# Not stored: they belong to one invocation, and switching the sandbox off must be asked for each time.
OF_ONE_START = {"out", "resume", "device", "unsafe_code"}
OF_THE_TASK = {
    "task",
    "data",
    "eval_data",
    "eval_split",
    "column",
    "env",
    "reward",
    "reward_weights",
    "accuracy_reward",
}


def storable(config: Config) -> dict[str, Any]:
    return _portable(config.model_dump(mode="json", exclude=OF_ONE_START), type(config))


def fresh_config(given: Mapping[str, Any]) -> Config:
    """A starting adapter's rank, alpha and scope take the place of the defaults."""
    for folder in filter(None, make_config(given).starting_adapters().values()):
        stored = StoredAdapter(Path(folder))
        given = {"lora_rank": stored.rank, "lora_alpha": stored.alpha, "adapter_scope": stored.scope, **given}
    return make_config(given)


def resumable(run: Path) -> Checkpoint | None:
    """The last checkpoint. None for a run that ended before its first, which comes before any log line."""
    if paths := list(checkpoints(run).values()):
        return Checkpoint(paths[-1])
    leftovers = {LOCK, "checkpoints", *(f"{log}.jsonl" for log in LOGS if not read_log(run, log))}
    if any(entry.name not in leftovers for entry in run.iterdir()):
        raise UserError(f"cannot resume: {run} holds no checkpoint")
    return None


def resumed_config(state: State, given: Mapping[str, Any]) -> Config:
    config = _overlay(state.config, given, state.config.keys() - FREE_ON_RESUME, "resume")
    if config.steps < state.progress.step:
        raise UserError(f"cannot resume with --steps {config.steps}: the run is at step {state.progress.step}")
    return config


def open_trained(path: Path, given: Mapping[str, Any]) -> tuple[Config, dict[str, Path]]:
    """The config and the adapters' folders of a run or of one of its checkpoints."""
    if (path / "state.json").is_file():
        stored = Checkpoint(path).state.config
    elif (path / "config.json").is_file() and (path / "adapters").is_dir():
        stored = read_json(path / "config.json")
    else:
        raise UserError(f"{path} is neither a run's folder nor a checkpoint")
    outdated = {"rollout_server", "kernels", "cache_tokens", "micro_batch_tokens", "decode_rows"}
    if given.get("task", stored["task"]) != stored["task"]:
        outdated |= OF_THE_TASK | (_task_defaults_in(stored) - OF_THE_ADAPTERS)
    if given.get("eval_data"):  # the validation split would not read it
        outdated.add("eval_split")
    config = _overlay({k: v for k, v in stored.items() if k not in outdated}, given, OF_THE_ADAPTERS, "use")
    aside = stored["eval_size"] if stored["eval_split"] == "validation" else 0
    if config.eval_split == "validation" and config.task == stored["task"] and config.eval_size > aside:
        raise UserError(
            f"this run set {aside} problems aside for validation and trained on the rest; use the test split"
        )
    return config, {name: path / "adapters" / name for name in config.learning_rates()}


def _task_defaults_in(stored: Mapping[str, Any]) -> set[str]:
    """The settings that the run has from its task, and that would not suit another."""
    tables = (task_defaults(stored["task"], device, stored["method"]) for device in ("cpu", "cuda"))
    return {name for table in tables for name, value in table.items() if stored.get(name) == value}


def _overlay(stored: Mapping[str, Any], given: Mapping[str, Any], fixed: set[str], verb: str) -> Config:
    for name, value in _portable(given, method_class(stored["method"]).Config).items():
        if name in fixed and name in stored and value != stored[name]:
            trained = "without it" if stored[name] is None else f"with {stored[name]}"
            raise UserError(f"cannot {verb} this run with {flag(name)} {value}: it was trained {trained}")
    # Until runs stored their precision, it followed from the device.
    dtype = "bfloat16" if choose_device(given.get("device")) == "cuda" else "float32"
    return make_config({"dtype": dtype, **stored, **given})


def _portable(settings: Mapping[str, Any], kind: type[Config]) -> dict[str, Any]:
    """With the model's full name and absolute paths."""
    result = {name: _absolute(str(v)) if v and name in kind.paths() else v for name, v in settings.items()}
    if "model" in settings:
        result["model"] = locate(str(settings["model"]))
    if isinstance(settings.get("reward"), list):
        result["reward"] = [_absolute_code(str(name)) for name in settings["reward"]]
    if settings.get("env"):
        result["env"] = _absolute_code(str(settings["env"]))
    return result


def _absolute_code(name: str) -> str:
    """FILE.py:NAME, or the name of something built in."""
    file, _, attribute = name.rpartition(":")
    return f"{_absolute(file)}:{attribute}" if file else name


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name
