"""The last finished step, kept on the host: it can be saved while the next one changes the weights, hangs or fails."""

import threading
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from binac_fast.engine.interface import Engine
from binac_fast.errors import UserError
from binac_fast.runs.checkpoint import State, save_checkpoint
from binac_fast.runs.export import export_adapter
from binac_fast.runs.folder import RunFolder
from binac_fast.runs.state import Progress


class Saver:
    """Keeps and writes checkpoints. `state` holds what no step changes, and any thread may call `save`."""

    def __init__(
        self, folder: RunFolder, state: State, engine: Engine, moments: Mapping[str, Tensor], base_model: str
    ) -> None:
        self._folder, self._state, self._engine, self._base_model = folder, state, engine, base_model
        self._adapters = {f"adapters/{name}": adapter for name, adapter in engine.adapters.items()}
        self._adapters |= {f"references/{name}": adapter for name, adapter in engine.references.items()}
        self._live = {**moments, **{name: adapter.weights for name, adapter in self._adapters.items()}}
        self._host = {name: _on_host(tensor) for name, tensor in self._live.items()}
        self._moments = {name: self._host[name] for name in moments}
        self._stream = torch.cuda.Stream() if engine.device.type == "cuda" else None
        # Copied last, this mark shows on the host that all before it has arrived, even once the GPU has failed.
        self._mark = torch.ones(1, device=engine.device)
        self._arrived = _on_host(self._mark).zero_()
        self._copied: torch.cuda.Event | None = None
        self._lock, self._unsaved = threading.Lock(), False

    def keep(self, progress: Progress, method: Any) -> None:
        """Copy this step's state to the host. On a GPU the copy runs beside the next rollouts.

        Call it between steps, when the logs hold all that has happened.
        """
        with self._lock:
            logs = self._folder.log_sizes()
            state = replace(self._state, progress=deepcopy(progress), method=deepcopy(method), logs=logs)
            self.wait_for_copy()
            self._arrived.zero_()
            self._state, self._unsaved = state, True
            self._start_copy()

    def wait_for_copy(self) -> None:
        """Wait until the copy that `keep` began has ended. Only then may the weights or the moments change."""
        if self._copied:
            self._copied.synchronize()

    def save(self) -> None:
        """Write the step that was kept last to the disk, unless it is there already."""
        with self._lock:
            if not self._unsaved:
                return
            with suppress(RuntimeError):  # after any kernel's fault, every call to CUDA raises
                self.wait_for_copy()
            if self._arrived.item() != 1:
                raise UserError(f"step {self._state.progress.step} is not saved, because its copy to the host failed")
            self._folder.sync_logs()
            save_checkpoint(self._folder.path, self._state, self._moments, self._write_adapters)
            self._unsaved = False

    def _start_copy(self) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with self._stream or nullcontext():
            for name, tensor in self._live.items():
                self._host[name].copy_(tensor, non_blocking=True)
            self._arrived.copy_(self._mark, non_blocking=True)
        if self._stream:
            self._copied = self._stream.record_event()

    def _write_adapters(self, root: Path) -> None:
        scope, chat = self._engine.scope, self._engine.chat
        for place, adapter in self._adapters.items():
            export_adapter(root / place, adapter, scope, chat, self._base_model, self._host[place])


def _on_host(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
