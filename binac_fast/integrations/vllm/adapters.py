"""Keeps a vLLM server's copies of the adapters up to date, through folders that both sides can read."""

import os
import shutil
import tempfile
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

    def clear(self) -> None:
        while self._served:
            self._remove(self._served.popitem()[1][1])

    def _add(self, adapter: Adapter, retries: int) -> str:
        """The files stay while the name is in use: vLLM reads them again after evicting an adapter."""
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
        with suppress(ServerError):  # a name left behind is never asked for, and this must not hide an earlier error
            self.client.unload(name)
        shutil.rmtree(self.folder / name, ignore_errors=True)
