"""`binac export`: the actor in the most standard form that its scope allows, and under run/ what `load` needs."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, GenerationConfig

from binac_fast.engine.budgets import GIB, free_memory, weight_bytes
from binac_fast.errors import UserError
from binac_fast.inference.card import model_card
from binac_fast.model.chat import ChatFormat
from binac_fast.model.loading import Pretrained
from binac_fast.model.runtime import Runtime
from binac_fast.runs.adapter_files import CONFIGS, WEIGHTS
from binac_fast.runs.export import StoredAdapter, load_peft
from binac_fast.runs.files import write_json
from binac_fast.runs.origin import Origin, identify
from binac_fast.runs.start import Start
from binac_fast.runs.stored import read_trained

HUB_ID = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)
_SNAPSHOT = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+")  # in the Hub's cache
# Only training needs these, and they may name a file, a server or an account. So do the settings that are paths.
PRIVATE = {
    *("reward", "reward_weights", "accuracy_reward", "column"),
    *("judge_url", "judge_model", "rollout_server", "report_to"),
}
CODE = ("method", "task", "env")


def export(
    start: Start, output: Path, say: Callable[[str], None], *, merge: bool | None, dtype: str, base_model: str | None
) -> None:
    config, model = start.config, Pretrained(start.config.model)
    if merge and config.adapter_scope == "reply":
        raise UserError("an adapter of scope reply acts on some tokens only, so it cannot be merged; leave out --merge")
    merged = config.adapter_scope == "all" and merge is not False
    if dtype != "float32" and not merged:
        raise UserError("--dtype is that of merged weights, and this export has none")
    if base_model and not HUB_ID.fullmatch(base_model):
        raise UserError(f"--base-model takes a Hub id, OWNER/NAME, not {base_model!r}")
    base, chat = base_model or _public_name(model.name), model.chat(config.template_arguments)
    adapters = {name: StoredAdapter(Path(folder)) for name, folder in start.adapters.items() if folder}
    with _new_folder(output) as folder:
        for name, adapter in adapters.items():
            _copy_adapter(adapter, folder / "run/adapters" / name, base)
        _write_run(start, model, folder / "run", base)
        if merged:
            _merge(model, adapters["actor"], chat, getattr(torch, dtype), folder)
        else:
            _copy_adapter(adapters["actor"], folder, base)
        _save_tokenizer(chat, folder)
        card = model_card(start, model, chat, output.resolve().name, base, merged)
        (folder / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")
    say(f"Wrote {output}: the actor {f'merged into {base}, in {dtype}' if merged else f'as an adapter of {base}'}")
    if not HUB_ID.fullmatch(base):
        say("The base model is a local folder, so only its name is stored. If it is on the Hub, give --base-model.")


def _public_name(model: str) -> str:
    if cached := _SNAPSHOT.fullmatch(model):
        return f"{cached[1]}/{cached[2]}"
    return Path(model).name if Path(model).is_absolute() else model


@contextmanager
def _new_folder(output: Path) -> Iterator[Path]:
    """It appears whole, or not at all."""
    try:
        if os.path.lexists(output) and not (output.is_dir() and not any(output.iterdir())):
            raise UserError(f"--output {output} exists already; name a new or an empty folder")
        target = output.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            (folder := Path(scratch, "export")).mkdir()
            yield folder
            folder.rename(target)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {output}: {getattr(error, 'strerror', None) or error}") from None


def _copy_adapter(adapter: StoredAdapter, folder: Path, base: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in (WEIGHTS, "binac.json", "chat_template.jinja"):
        if (source := adapter.folder / name).is_symlink():  # in a run from someone else, it could name any file here
            raise UserError(f"{source} is a link, which an export does not follow; put a copy in its place")
        if source.exists():
            shutil.copyfile(source, folder / name)
    write_json(folder / CONFIGS[adapter.scope], adapter.config | {"base_model_name_or_path": base})


def _write_run(start: Start, model: Pretrained, folder: Path, base: str) -> None:
    assert start.path is not None
    stored, private = read_trained(start.path)[0], PRIVATE | start.config.paths()
    # An own method or task may not mark its paths.
    private |= {
        name for name, v in stored.items() if isinstance(v, str) and v.startswith("/") and os.access(v, os.F_OK)
    }
    settings = {name: value for name, value in stored.items() if name not in private} | {"model": base}
    settings |= {name: settings[name].rpartition("/")[2] for name in CODE if settings.get(name)}
    contents = {name: digests for name, digests in start.origin.contents.items() if name in CODE}
    write_json(folder / "config.json", settings)
    write_json(folder / "origin.json", asdict(Origin(identify(model), contents, start.origin.form)))


def _merge(model: Pretrained, actor: StoredAdapter, chat: ChatFormat, dtype: torch.dtype, folder: Path) -> None:
    cpu = torch.device("cpu")
    if (needed := weight_bytes(model.spec, Runtime.on(cpu, "torch", "float32"))) > (free := free_memory(cpu)):
        raise UserError(
            f"merging needs {needed / GIB:.1f} GiB of memory, and {free / GIB:.1f} are free; try --no-merge"
        )
    base = AutoModelForCausalLM.from_pretrained(model.name, dtype=torch.float32, trust_remote_code=False)
    merged = load_peft(base, actor.folder).merge_and_unload(safe_merge=True).to(dtype)
    ids: dict[str, Any] = {name: getattr(chat.tokenizer, name) for name in ("bos_token_id", "pad_token_id")}
    merged.generation_config = GenerationConfig(eos_token_id=list(chat.stop_ids), **ids)  # greedy, as evaluation is
    vars(merged.config).pop("auto_map", None)  # it names code that is not copied
    merged.save_pretrained(folder)
    for path in model.processor_files():
        shutil.copyfile(path, folder / path.name)
    for shard in folder.glob("*.safetensors"):  # written for their owner alone, whatever the umask
        shutil.copymode(folder / "config.json", shard)


def _save_tokenizer(chat: ChatFormat, folder: Path) -> None:
    """The arguments that the template had in training become its defaults, for callers who give none."""
    template = chat.tokenizer.get_chat_template()
    used = {name: value for name, value in chat.arguments.items() if name.isidentifier() and name in template}
    defaults = "".join(f"{{% set {name} = {name} | default({value!r}) %}}" for name, value in used.items())
    chat.tokenizer.chat_template = defaults + template
    chat.tokenizer.save_pretrained(folder)
