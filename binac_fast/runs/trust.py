"""A run from someone else is data: it may not run code, read files, reach a server or write outside its folder.

A user's own runs are told apart by signatures, made with a key that lies in the user's home and in no run.
"""

import hmac
import json
import os
import secrets
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from binac_fast.config import Config, expanded, marked
from binac_fast.config.code import code_file, is_module, is_object
from binac_fast.config.fields import listed
from binac_fast.data.hub import HUB_ID
from binac_fast.errors import UserError
from binac_fast.runs.folder import ENTRIES
from binac_fast.runs.origin import file_digest

KEY_BYTES = 32


@dataclass(frozen=True)
class Action:
    setting: str
    target: str
    words: str  # what the run would do, with {} for the target
    content: str | None = None  # a hash, for code inside the run's folder: whoever sent the folder could replace it

    def signature(self, key: bytes) -> str:
        return hmac.new(key, json.dumps([self.setting, self.target, self.content]).encode(), "sha256").hexdigest()


def signatures(config: Config, run: Path) -> list[str]:
    """Sign what the user has set this run up to do. The list is empty if the key cannot be made or read."""
    actions = list(_actions(config, run, writing=True))
    key = _key(create=True) if actions else None
    return [action.signature(key) for action in actions] if key else []


def require_trust(config: Config, given: Collection[str], signed: Collection[str], run: Path, *, writing: bool) -> None:
    """Raise unless each of the run's actions comes from a setting that the user has `given`, or is `signed`."""
    if not config.trust_run:
        _require_signed(_actions(config, run, writing), given, signed, run)


def require_trusted_classes(
    stored: Mapping[str, Any], given: Mapping[str, Any], signed: Collection[str], run: Path
) -> None:
    """Check a stored method and task ahead of the rest, because making the config imports them."""
    if given.get("trust_run") is not True:
        _require_signed(_code_actions(stored, ("method", "task"), run.resolve()), given, signed, run)


def _require_signed(actions: Iterable[Action], given: Collection[str], signed: Collection[str], run: Path) -> None:
    key = _key(create=False)
    refused = [
        action.words.format(action.target)
        for action in actions
        if action.setting not in given and not (key and action.signature(key) in signed)
    ]
    if refused:
        raise UserError(
            f"the run {run} would {' and '.join(dict.fromkeys(refused))}, and nothing shows that you set it up so; "
            "if you trust it, give --trust-run"
        )


def _actions(config: Config, run: Path, writing: bool) -> Iterator[Action]:
    """List what the run would do that needs trust. The model needs none, since its weights are checked by hash."""
    kind, home = type(config), run.resolve()
    yield from _code_actions(dict(config), marked(kind, code=True), home)
    for setting in marked(kind, url=True):
        for url in map(str, filter(None, listed(getattr(config, setting)))):
            yield Action(setting, url, "send your prompts and your key to {}")
    for setting in marked(kind, path=True, adapter=False):
        for source in map(str, filter(None, listed(getattr(config, setting)))):
            if os.access(source, os.F_OK):
                yield Action(setting, os.path.realpath(source), "read the data in {}")
            elif HUB_ID.fullmatch(source):  # its card may name any URL
                yield Action(setting, source, "download the data set {}")
    if writing:
        if "wandb" in config.report_to:
            yield Action("report_to", "wandb", "log to {} with your key")
        for target in _links_out_of(home):
            yield Action("link", target, "write through a link to {}")


def _code_actions(settings: Mapping[str, Any], names: Iterable[str], home: Path) -> Iterator[Action]:
    for setting in names:
        for name in listed(settings.get(setting)):
            if name and not name.isidentifier() and not is_object(name):
                file = code_file(name)
                content = file_digest(file) if file and file.is_relative_to(home) else None
                target = f"{name} ({file or 'no file found'})" if is_module(name) else str(file)
                yield Action(setting, target, "run the code in {}", content)


def _links_out_of(run: Path) -> Iterator[str]:
    for name in sorted(ENTRIES):
        inside = [] if name == "wandb" else (run / name).rglob("*")  # W&B makes links of its own
        for path in (run / name, *inside):
            if path.is_symlink() and not Path(target := os.path.realpath(path)).is_relative_to(run):
                yield target


def _key(*, create: bool) -> bytes | None:
    path = Path(os.environ.get("XDG_STATE_HOME") or expanded("~/.local/state"), "binac-fast", "key")
    if not path.is_absolute():  # the current directory may be the stranger's
        return None
    with suppress(OSError):
        if create and not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file, suppress(FileExistsError):
                file.write(secrets.token_bytes(KEY_BYTES))
                os.link(file.name, path)  # of runs that start together, the first one's key stays
        if len(key := path.read_bytes()) == KEY_BYTES:
            return key
    return None
