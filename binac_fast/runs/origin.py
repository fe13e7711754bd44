"""What a run was made from, known by content: so a moved file is the same file, and an edited one is not."""

import dis
import hashlib
import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from binac_fast.config import Config
from binac_fast.config.code import code_file, find_code, is_missing, is_object, is_own, short_name, unwrapped
from binac_fast.errors import UserError, first_line
from binac_fast.model.loading import Pretrained
from binac_fast.runs.adapter_files import WEIGHTS
from binac_fast.runs.form import PromptForm

CODE = ("reward", "env", "method", "task")
STARTS = ("init_adapter", "init_critic")
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)


@dataclass(frozen=True)
class ModelIdentity:
    weights: str  # a hash
    revision: str | None  # on the Hub
    files: dict[str, str]  # the other files' hashes, by name


@dataclass(frozen=True)
class Origin:
    """A run from before these were stored has the defaults."""

    model: ModelIdentity | None = None
    contents: dict[str, list[str | None]] = field(default_factory=dict)  # by setting: see `content`
    form: PromptForm | None = None
    signatures: list[str] = field(default_factory=list)  # see trust.py


def identify(model: Pretrained) -> ModelIdentity:
    paths = model.weight_files()
    folder = paths[0].parent
    files = {name: digest for name in MODEL_FILES if (digest := file_digest(folder / name))}
    return ModelIdentity(_weights_digest(paths), folder.name if folder.parent.name == "snapshots" else None, files)


def same_model(origin: Origin, config: Config, verb: str) -> ModelIdentity:
    """The model as it is now, which must have the weights that the run was trained on."""
    model = Pretrained(config.model)
    now, then = identify(model), origin.model
    if then and now.weights != then.weights:
        revision = f" (the Hub's revision {then.revision}; `hf download --revision` gets it)" if then.revision else ""
        raise UserError(
            f"cannot {verb} this run with --model {model.name}: it was trained on other weights{revision}; "
            "give --model the folder that holds those"
        )
    return now


def content(setting: str, value: Any) -> list[str | None]:
    """A setting's value with a hash in the place of each path. None stands for a file that cannot be read."""
    names = [
        name if isinstance(name, str) else str(name) for name in (value if isinstance(value, list) else [value]) if name
    ]
    if setting in STARTS:
        return [file_digest(Path(folder, WEIGHTS)) for folder in names]
    return [_code_content(name) for name in names]


def contents(config: Config, settings: tuple[str, ...]) -> dict[str, list[str | None]]:
    return {name: content(name, value) for name in settings if (value := getattr(config, name, None))}


def same_code(setting: str, value: Any, stored: Any, origin: Origin) -> bool:
    """Whether it is the run's code, given another way: a moved file, or an object of the same name as a file's."""
    now, then = (names if isinstance(names, list) else [names] for names in (value, stored))
    if len(now) != len(then) or not all(isinstance(name, str) for name in now + then):
        return False
    known = origin.contents.get(setting, [])

    def same(index: int) -> bool:
        name, before = now[index], then[index]
        if is_object(name) or is_object(before):
            return is_own(name) and is_own(before) and short_name(name) == short_name(before)
        return name == before or ((found := _code_content(name)) is not None and [found] == known[index : index + 1])

    return all(map(same, range(len(now))))


def edited(origin: Origin, stored: Mapping[str, Any], config: Config, model: ModelIdentity) -> list[str]:
    """The files in use that the run knew with another content."""
    files = []
    for setting in CODE:
        value, before = getattr(config, setting), origin.contents.get(setting, [])
        if value and value == stored.get(setting):
            names = value if isinstance(value, list) else [value]
            pairs = zip(names, before, strict=False)
            files += [str(code_file(n) or n) for n, old in pairs if not is_missing(n) and _code_content(n) != old]
    known = origin.model.files if origin.model else {}
    files += [f"{config.model}/{name}" for name, old in known.items() if model.files.get(name, old) != old]
    return list(dict.fromkeys(files))


def file_digest(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
    except OSError:
        return None


def _code_content(name: str) -> str | None:
    if is_object(name):
        return None if is_missing(name) else _source_digest(find_code(name, "code"))
    if (file := code_file(name)) is None:
        return name
    return (digest := file_digest(file)) and f"{digest}:{short_name(name)}"


def _source_digest(value: Any) -> str | None:
    """With the numbers and texts that it has captured. None where Python has neither, as for a class in a notebook."""
    parts = [repr(pair) for pair in _captured(value) if isinstance(pair[1], int | float | str)]
    with suppress(OSError, TypeError):
        parts.append(inspect.getsource(unwrapped(getattr(value, "kind", value))))
    return hashlib.sha256("".join(parts).encode()).hexdigest() if parts else None


def _captured(function: Any) -> list[tuple[Any, Any]]:
    """A partial's arguments and a closure's variables, less those that it assigns to, such as a count of calls."""
    if isinstance(function, partial):
        return [*enumerate(function.args), *sorted(function.keywords.items()), *_captured(function.func)]
    with suppress(TypeError, ValueError):  # not a function, or a variable without a value
        variables = inspect.getclosurevars(function).nonlocals
        assigned = {step.argval for step in dis.get_instructions(function) if step.opname == "STORE_DEREF"}
        return [pair for pair in variables.items() if pair[0] not in assigned]
    return []


def _weights_digest(paths: list[Path]) -> str:
    """Of every byte of every tensor, however they are divided among files. XXH3 runs at the speed of memory."""
    tensors = []
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
            for name in names:
                with safe_open(path, "pt") as file:  # opened each time, so that its pages are not kept mapped
                    raw = file.get_tensor(name).reshape(-1).view(torch.uint8).numpy()
                    tensors.append(f"{name} {xxhash.xxh3_128_hexdigest(raw.data)}")
        except SafetensorError as error:
            raise UserError(f"cannot read {path}: {first_line(error)}") from None
    return xxhash.xxh3_128_hexdigest("\n".join(sorted(tensors)).encode())
