"""What a run was made from, known by content: so a moved file is the same file, and an edited one is not."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open

from binac_fast.config import Config
from binac_fast.config.code import code_file, is_object, is_own, short_name
from binac_fast.config.fields import listed
from binac_fast.errors import UserError
from binac_fast.model.loading import Pretrained
from binac_fast.runs.adapter_files import WEIGHTS
from binac_fast.runs.files import tensor_names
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
    sizes: dict[str, int] = field(default_factory=dict)  # the numbers of training and evaluation problems
    public: list[str] = field(default_factory=list)  # the settings that a report may show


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
    names = [str(name) for name in listed(value) if name]
    if setting in STARTS:
        return [file_digest(Path(folder, WEIGHTS)) for folder in names]
    return [_code_content(name) for name in names]


def contents(config: Config, settings: tuple[str, ...]) -> dict[str, list[str | None]]:
    return {name: content(name, value) for name in settings if (value := getattr(config, name, None))}


def same_code(setting: str, value: Any, stored: Any, origin: Origin) -> bool:
    """Whether it is the run's code, given another way: a moved file, or an object of the same name as a file's."""
    now, then = listed(value), listed(stored)
    if len(now) != len(then) or not all(isinstance(name, str) for name in now + then):
        return False
    known = origin.contents.get(setting, [])

    def same(index: int) -> bool:
        name, before = now[index], then[index]
        if is_object(name) or is_object(before):
            return is_own(name) and is_own(before) and short_name(name) == short_name(before)
        named = before in (name, Path(name).name)  # an export has only the file's name
        return named or ((found := _code_content(name)) is not None and [found] == known[index : index + 1])

    return all(map(same, range(len(now))))


def edited(origin: Origin, stored: Mapping[str, Any], config: Config, model: ModelIdentity) -> list[str]:
    """The files that the settings name and whose content has changed. Files that these import are not known."""
    files = []
    for setting in CODE:
        now, then = listed(getattr(config, setting) or []), listed(stored.get(setting) or [])
        for name, before, old in zip(now, then, origin.contents.get(setting, []), strict=False):
            if Path(name).name == Path(str(before)).name and (file := code_file(name)) and _code_content(name) != old:
                files.append(str(file))
    known = origin.model.files if origin.model else {}
    files += [f"{config.model}/{name}" for name, old in known.items() if model.files.get(name, old) != old]
    return list(dict.fromkeys(files))


def file_digest(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
    except OSError:
        return None


def _code_content(name: str) -> str | None:
    if (file := code_file(name)) is None:
        return name
    return (digest := file_digest(file)) and f"{digest}:{short_name(name)}"


def _weights_digest(paths: list[Path]) -> str:
    """Of every byte of every tensor, however they are divided among files. XXH3 runs at the speed of memory."""
    tensors = []
    for path in paths:
        for name in tensor_names(path):
            with safe_open(path, "pt") as file:  # opened each time, so that its pages are not kept mapped
                raw = file.get_tensor(name).reshape(-1).view(torch.uint8).numpy()
                tensors.append(f"{name} {xxhash.xxh3_128_hexdigest(raw.data)}")
    return xxhash.xxh3_128_hexdigest("\n".join(sorted(tensors)).encode())
