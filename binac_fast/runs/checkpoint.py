"""Checkpoints: folders of safetensors and JSON that appear whole or not at all."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from binac_fast.errors import UserError
from binac_fast.runs.adapter_files import WEIGHTS
from binac_fast.runs.disk import (
    copy_folder,
    sync_folder,
    tensor_names,
    write_json,
    writing,
)
from binac_fast.runs.export import StoredAdapter
from binac_fast.runs.origin import Origin
from binac_fast.runs.state import FORMAT, Progress, as_damage, checkpoints, read_as, read_state
from binac_fast.runs.tensor_files import read_tensors, write_tensors


@dataclass(frozen=True)
class State:
    config: dict[str, Any]
    data: str  # a hash of the training and evaluation problems
    progress: Progress
    logs: dict[str, int]  # the logs' sizes in bytes
    method: Any  # what the method's `state()` returned
    origin: Origin = field(default_factory=Origin)


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path, stored = path, read_state(path)
        with as_damage():
            self.state = read_as(State, stored, path / "state.json")
            depth = read_as(int, self.state.config.get("max_staleness", 0), path / "state.json")
        progress = self.state.progress
        progress.oldest_weights = max(progress.oldest_weights, progress.step - depth)

    @property
    def adapters(self) -> Path:
        return self.path / "adapters"

    @property
    def references(self) -> dict[str, Path]:
        """The starting adapters that the KL term pulls towards."""
        return {folder.name: folder for folder in self.path.glob("references/*/")}

    def require_whole(self) -> "Checkpoint":
        with as_damage():
            trained = {name.partition(".")[0] for name in tensor_names(self.path / "optimizer.safetensors")}
        require_adapters({*(self.adapters / name for name in trained), *self.adapters.glob("*/")})
        require_adapters(self.references.values())
        return self

    def load_optimizer(self, state: Mapping[str, Tensor], optional: Mapping[str, Tensor]) -> None:
        """Fill the tensors in place. An `optional` tensor that is not stored stays as it is."""
        stored = read_tensors(self.path / "optimizer.safetensors")
        for name, tensor in {**state, **{name: optional[name] for name in optional.keys() & stored.keys()}}.items():
            if name not in stored or stored[name].shape != tensor.shape:
                raise UserError(f"the checkpoint {self.path} lacks the optimiser's {name}")
            tensor.copy_(stored[name])


def require_adapters(folders: Iterable[Path]) -> None:
    with as_damage():
        for folder in sorted(folders):
            tensor_names(StoredAdapter(folder).folder / WEIGHTS)


def last_whole(run: Path) -> Path | None:
    for path in reversed(checkpoints(run).values()):
        with suppress(UserError):
            return Checkpoint(path).require_whole().path
    return None


def save_checkpoint(
    run: Path, state: State, optimizer: dict[str, Tensor], write_adapters: Callable[[Path], None]
) -> None:
    """Write a checkpoint, copy its adapters, settings and origin to the run's folder, and remove old checkpoints."""
    root = run / "checkpoints"
    path, scratch = root / f"step-{state.progress.step:06d}", root / ".partial"
    described = {"format": FORMAT, **asdict(state)}
    with writing(run):
        shutil.rmtree(scratch, ignore_errors=True)
        if path.exists():  # the weights of a step never change, but an evaluation may have followed
            write_json(path / "state.json", described)
        else:
            try:
                scratch.mkdir(parents=True)
                write_adapters(scratch)
                for folder in scratch.iterdir():
                    sync_folder(folder)
                write_tensors(scratch / "optimizer.safetensors", optimizer)
                write_json(scratch / "state.json", described)
                scratch.rename(path)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
            sync_folder(root)
        copy_folder(path / "adapters", run / "adapters")
        write_json(run / "origin.json", described["origin"])
        write_json(run / "config.json", state.config)
        for step, old in list(checkpoints(run).items())[: -state.config["keep_checkpoints"]]:
            if step not in (state.progress.best_step, state.progress.kept_step):
                shutil.rmtree(old.rename(scratch))  # renamed first, so that no half-deleted one looks whole
