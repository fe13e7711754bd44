"""Copies of metrics.jsonl and eval.jsonl in TensorBoard and Weights & Biases."""

import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

from binac_fast.config import Config, marked
from binac_fast.config.public import public_names, shown_settings
from binac_fast.errors import first_line, require_extra
from binac_fast.runs.disk import read_json, write_json
from binac_fast.runs.folder import read_log
from binac_fast.runs.records import Line

PREFIXES = {"metrics": "train", "eval": "eval"}  # by log, in their order within a step
NAMES = ("model", "method", "task")  # the only free text that W&B gets
Entry = tuple[str, Line]  # a log's name and one of its lines


def require_trackers(names: Iterable[str]) -> None:
    for name in names:
        if name == "wandb":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        require_extra(name, f"--report-to {name}")


class Trackers:
    """The run's trackers, on rank 0. One that fails is dropped and the run goes on; --resume sends what it missed."""

    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        self._config, self._warn = config, warn
        self._open: dict[str, TensorBoard | Wandb] = {}

    def open(self, run: Path) -> None:
        """Bring the trackers level with the logs, which a resumed run has already rewound to its checkpoint."""
        for name in dict.fromkeys(self._config.report_to):
            with self._guarded(name):
                self._open[name] = TensorBoard(run) if name == "tensorboard" else Wandb(run, self._config)
                entries = [(log, line) for log in PREFIXES for line in read_log(run, log)]
                self._open[name].write(sorted(entries, key=_position))

    def log(self, log: str, line: Line) -> None:
        for name, tracker in list(self._open.items()):
            with self._guarded(name):
                tracker.write([(log, line)])

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for name in list(self._open):
            with self._guarded(name):
                self._open.pop(name).close(failed=error is not None)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(f"Logging to {name} failed and is now off; the run's own logs are whole: {first_line(error)}")
            if tracker := self._open.pop(name, None):
                with suppress(Exception):
                    tracker.close(failed=True)


class TensorBoard:
    """Writes event files. Each start replaces the earlier one, which may hold steps that are about to run again."""

    SUFFIX = ".binac"

    def __init__(self, run: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = run / "tensorboard"
        for old in folder.glob(f"events.out.tfevents.*{self.SUFFIX}"):
            old.unlink()
        self._writer = SummaryWriter(str(folder), filename_suffix=self.SUFFIX)

    def write(self, entries: Sequence[Entry]) -> None:
        now = time.time()
        for log, line in entries:
            age = entries[-1][1]["train_time"] - line["train_time"]  # keeps earlier lines apart on the time axis
            for tag, value in _scalars(log, line).items():
                self._writer.add_scalar(tag, value, line["step"], walltime=now - age)
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class Wandb:
    """Sends numbers and a few settings. Nothing sent can be taken back, so a step that runs again is not resent."""

    def __init__(self, run: Path, config: Config) -> None:
        import wandb

        self._file = run / "wandb.json"
        new: dict[str, Any] = {"id": uuid.uuid4().hex[:12], "sent": -1}
        self._state = read_json(self._file) if self._file.exists() else new
        # By default it would upload the terminal's output, which shows transcripts, and the command line.
        private = wandb.Settings(
            console="off",
            save_code=False,
            disable_git=True,
            host="",
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or "binac-fast",
            name=os.environ.get("WANDB_NAME") or run.resolve().name,
            id=self._state["id"],
            dir=run,
            config=_public_settings(config),
            allow_val_change=True,
            resume="allow",
            reinit="create_new",
            settings=private,
        )
        self._run.define_metric("*", step_metric="step")

    def write(self, entries: Sequence[Entry]) -> None:
        fresh = [entry for entry in entries if _position(entry) > self._state["sent"]]
        for log, line in fresh:
            self._run.log({"step": line["step"], **_scalars(log, line)}, step=_position((log, line)), commit=True)
            self._state["sent"] = _position((log, line))
        write_json(self._file, self._state)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _position(entry: Entry) -> int:
    """Number a run's log lines in rising order. A step that runs again after a resume gets the same numbers."""
    log, line = entry
    return 2 * line["step"] + (log == "eval")


def _scalars(log: str, line: Line) -> dict[str, float]:
    return {
        f"{PREFIXES[log]}/{name}": value
        for name, value in line.items()
        if name != "step" and isinstance(value, int | float)
    }


def _public_settings(config: Config) -> dict[str, Any]:
    """Return the public numbers, switches and choices. Free text could hold a path, an address or a prompt."""
    fields, public = type(config).model_fields, public_names(type(config))
    shown = shown_settings(config.model_dump(mode="json", include=public), public, marked(type(config), code=True))
    return {
        name: value
        for name, value in shown.items()
        if name in NAMES or isinstance(value, int | float) or value in get_args(fields[name].annotation)
    }
