"""Keeps a vLLM server's copies of the adapters up to date, through folders that both sides can read."""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from binac_fast.errors import UserError
from binac_fast.integrations.vllm.client import RETRIES, Client, ServerError
from binac_fast.model.lora import Adapter

FOLDER_VARIABLE = "BINAC_ROLLOUT_FOLDER"

Export = Callable[[Path, Adapter], None]


class ServedAdapters:
    """vLLM finds weights and cached KV by an adapter's name and path, so neither is ever used twice."""

    def __init__(self, client: Client, export: Export) -> None:
        self.client, self._export = client, export
        self.folder = Path(os.environ.get(FOLDER_VARIABLE) or tempfile.gettempdir()).expanduser().resolve()
        self._served: dict[Adapter, tuple[int, str]] = {}  # the label that the server has, and under which name
        self._users = Counter[str]()  # requests that the server may still be working on, by name
        self._retired: set[str] = set()  # names to unload once their last request has ended

    def name(self, adapter: Adapter, retries: int = RETRIES) -> str:
        """The name under which the server has the adapter's present weights. Outdated ones are unloaded first."""
        for outdated in [served for served, (label, _) in self._served.items() if label != served.label]:
            self.remove(outdated)
        if adapter not in self._served:
            self._served[adapter] = adapter.label, self._add(adapter, retries)
        return self._served[adapter][1]

    def remove(self, adapter: Adapter) -> None:
        if adapter in self._served:
            self._remove(self._served.pop(adapter)[1])

    @property
    def in_use(self) -> bool:
        """Whether the server may still be working on a request."""
        return bool(self._users)

    def acquire(self, name: str) -> None:
        """Keep this name loaded until `release` is called for it."""
        self._users[name] += 1

    def release(self, name: str) -> None:
        self._users -= Counter([name])
        if name in self._retired:
            self._remove(name)

    def clear(self) -> None:
        """Unload every adapter. Call this only once the server has given up all requests."""
        self._users.clear()
        for name in list(self._retired):
            self._remove(name)
        while self._served:
            self._remove(self._served.popitem()[1][1])

    def _add(self, adapter: Adapter, retries: int) -> str:
        """Load the adapter under a new name. Its files stay, since vLLM reads them again after evicting it."""
        name = f"binac-{uuid4().hex}"
        try:
            self._write(self.folder / name, adapter)
            self.client.load(name, self.folder / name, retries)
        except BaseException:
            self._remove(name)
            raise
        return name

    def _write(self, folder: Path, adapter: Adapter) -> None:
        try:
            self._export(folder, adapter)
        except OSError as error:
            raise UserError(
                f"cannot write an adapter for the rollout server in {self.folder}: {error.strerror}; "
                f"{FOLDER_VARIABLE} names another folder"
            ) from None

    def _remove(self, name: str) -> None:
        """Unload a name once no request uses it: vLLM dies if it needs an evicted adapter whose files are gone."""
        if self._users[name]:
            self._retired.add(name)
            return
        self._retired.discard(name)
        with suppress(ServerError):  # a name left behind is never asked for, and this must not hide an earlier error
            self.client.unload(name)
        shutil.rmtree(self.folder / name, ignore_errors=True)
