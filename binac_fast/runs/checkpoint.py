"""Checkpoints: folders of safetensors and JSON that appear whole or not at all."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from binac_fast.config import Config
from binac_fast.errors import UserError
from binac_fast.runs.adapter_files import WEIGHTS
from binac_fast.runs.export import StoredAdapter
from binac_fast.runs.files import (
    copy_folder,
    read_json,
    read_tensors,
    sync_folder,
    tensor_names,
    write_json,
    write_tensors,
    writing,
)
from binac_fast.runs.origin import Origin

FORMAT = 1  # every later version must open it

T = TypeVar("T")


@dataclass
class Progress:
    """Where a run stands. With the seed, `step` fixes the random numbers and the schedule, and `drawn` the data."""

    step: int = 0
    drawn: int = 0  # training problems so far
    reserved: list[int] = field(default_factory=list)  # where the next steps' first problems lie in the data's order
    oldest_weights: int = 0  # no reply is sampled by those of an earlier step: a checkpoint did not hold them
    generated_tokens: int = 0
    seconds: float = 0.0  # in steps
    processor_seconds: float = 0.0  # of all ranks' threads, in steps
    evaluated: int | None = None  # the step of the last evaluation
    evaluated_tokens: int = 0  # generated until then
    best_step: int | None = None  # on the validation split
    best_accuracy: float = -1.0  # or the mean reward, in a run without an accuracy
    kept_step: int | None = None  # a checkpoint that an earlier version chose on the test split, and kept
    edited: list[str] = field(default_factory=list)  # files that changed before a resume, for the next step's line
    updates: dict[str, int] = field(default_factory=dict)  # optimiser steps with an advantage, by adapter
    idle_steps: int = 0  # in a row, without any advantage
    idle_counts: dict[str, int] = field(default_factory=dict)  # of their graded replies
    bad_updates: int = 0  # in a row, with a gradient that was not finite

    def planned_steps_done(self, config: Config) -> int:
        """Of `config.steps`. Under --epochs each stands for --problems problems, of which a step may draw more."""
        return min([self.drawn, *self.reserved]) // config.problems if config.epochs else self.step

    def spent(self) -> dict[str, float]:
        """What training has cost so far, under the logs' names."""
        times = {"train_time": self.seconds, "processor_time": self.processor_seconds}
        return {"generated_tokens": self.generated_tokens} | times


@dataclass(frozen=True)
class State:
    config: dict[str, Any]
    data: str  # a hash of the training and evaluation problems
    progress: Progress
    logs: dict[str, int]  # their sizes in bytes
    method: Any  # its own state
    origin: Origin = field(default_factory=Origin)


class Damaged(UserError):
    """A checkpoint's file is missing, cut short or not what was written."""


def read_as(kind: type[T], stored: Any, path: Path) -> T:
    try:
        return TypeAdapter(kind).validate_python(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"cannot read {path}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        with _damage():
            stored = read_json(path / "state.json")
        if (version := stored.pop("format", None)) != FORMAT:
            raise UserError(f"the checkpoint {path} has format {version}; this binac-fast reads format {FORMAT}")
        with _damage():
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
        with _damage():
            trained = {name.partition(".")[0] for name in tensor_names(self.path / "optimizer.safetensors")}
        require_adapters({*(self.adapters / name for name in trained), *self.adapters.glob("*/")})
        require_adapters(self.references.values())
        return self

    def load_optimizer(self, state: Mapping[str, Tensor], optional: Mapping[str, Tensor]) -> None:
        """An `optional` tensor that is not stored stays as it is."""
        stored = read_tensors(self.path / "optimizer.safetensors")
        for name, tensor in {**state, **{name: optional[name] for name in optional.keys() & stored.keys()}}.items():
            if name not in stored or stored[name].shape != tensor.shape:
                raise UserError(f"the checkpoint {self.path} lacks the optimiser's {name}")
            tensor.copy_(stored[name])


def require_adapters(folders: Iterable[Path]) -> None:
    with _damage():
        for folder in sorted(folders):
            tensor_names(StoredAdapter(folder).folder / WEIGHTS)


@contextmanager
def _damage() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise Damaged(str(error)) from None


def last_whole(run: Path) -> Path | None:
    for path in reversed(checkpoints(run).values()):
        with suppress(UserError):
            return Checkpoint(path).require_whole().path
    return None


def checkpoints(run: Path) -> dict[int, Path]:
    """By step, oldest first."""
    paths = (run / "checkpoints").glob("step-*")
    return dict(sorted((int(path.name[5:]), path) for path in paths if path.name[5:].isdecimal()))


def save_checkpoint(
    run: Path, state: State, optimizer: dict[str, Tensor], write_adapters: Callable[[Path], None]
) -> None:
    """The run's own adapters/, config.json and origin.json become copies of the checkpoint's."""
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
