"""A run's folder: who may write in it, and its logs."""

import json
import mmap
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from binac_fast.config import Config, short_name
from binac_fast.errors import UserError
from binac_fast.runs.disk import reading, writing
from binac_fast.runs.state import read_progress

RUNS = Path("runs")
LOGS = ("metrics", "eval", "samples")
LOCK = ".lock"
TIMINGS = "kernels.json"
ENTRIES = {  # all that a run writes
    *(LOCK, TIMINGS, "adapters", "checkpoints", "config.json", "origin.json", "report.html"),
    *("tensorboard", "wandb", "wandb.json", *(f"{log}.jsonl" for log in LOGS)),
}


def latest_run() -> Path:
    runs = [path.parent for path in RUNS.glob("*/config.json")]
    if not runs:
        raise UserError(f"there is no run under {RUNS}/; name the run's folder")
    return max(runs, key=lambda run: (run / "config.json").stat().st_mtime_ns)


def require_unused(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise UserError(f"--out {path} is a file")
    if path.exists() and not _holds_no_result(path):
        raise UserError(f"{path} is not empty; give another --out, or --resume to continue the run in it")


def never_saved(run: Path) -> bool:
    """Whether the folder is empty, or holds a run that ended before its first checkpoint and so logged nothing."""
    allowed = {LOCK, TIMINGS, "checkpoints", *(f"{log}.jsonl" for log in LOGS if not _size(run / f"{log}.jsonl"))}
    return _holds_only(run, allowed) and _holds_only(run / "checkpoints", {".partial"})


def _holds_no_result(run: Path) -> bool:
    """Whether the folder can be reused without loss, because its run failed before it finished a step."""
    if never_saved(run):
        return True
    if not (_holds_only(run, ENTRIES) and _holds_only(run / "checkpoints", {".partial", "step-000000"})):
        return False
    with suppress(UserError):
        progress, config = read_progress(run / "checkpoints/step-000000")
        unevaluated = config.get("eval_size") and progress.evaluated is None
        return not _size(run / "metrics.jsonl") and bool(config.get("steps") or unevaluated)
    return False


def _holds_only(folder: Path, names: Collection[str]) -> bool:
    if not os.path.lexists(folder):
        return True
    return folder.is_dir() and all(entry.name in names for entry in folder.iterdir())


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


class RunFolder:
    """A run's folder, locked for one process. The lock is released however that process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if (path / LOCK).is_symlink():
            raise UserError(f"{path / LOCK} is a link; remove it")
        self._lock = FileLock(path / LOCK)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"another process is running in {path}") from None
        except OSError as error:
            raise UserError(f"cannot write in {path}: {error.strerror}") from None

    @classmethod
    def dated(cls, config: Config) -> "RunFolder":
        name = f"{datetime.now():%Y%m%d-%H%M%S}-{short_name(config.method)}-{short_name(config.task)}"
        paths = (RUNS / (f"{name}-{n}" if n > 1 else name) for n in count(1))
        return cls(next(path for path in paths if not path.exists()))

    def close(self) -> None:
        self._lock.release()

    def append(self, log: str, lines: Iterable[Mapping[str, Any]]) -> None:
        with writing(self.path), self._log(log).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(line, allow_nan=False) + "\n" for line in lines)

    def clear(self) -> None:
        """Remove what a failed start has left."""
        require_unused(self.path)  # another run may have come and gone while the model loaded
        with writing(self.path):
            for entry in sorted(self.path.iterdir(), key=lambda entry: entry.name == "checkpoints"):
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                elif entry.name != LOCK:
                    entry.unlink()

    def log_sizes(self) -> dict[str, int]:
        return {log: _size(self._log(log)) for log in LOGS}

    def sync_logs(self) -> None:
        for log in LOGS:
            with writing(self.path), self._log(log).open("ab") as file:
                os.fsync(file.fileno())

    def rewind_logs(self, sizes: Mapping[str, int], step: int) -> list[Path]:
        """Drop what was logged after a checkpoint, whose steps run again. Returns the logs that had lost lines."""
        cut = []
        for log, size in self.log_sizes().items():
            path, expected = self._log(log), max(sizes.get(log, size), 0)
            with writing(self.path):
                if (whole := _end_of_lines(path, min(size, expected), step)) < size:
                    os.truncate(path, whole)
            if whole < expected:
                cut.append(path)
        return cut

    def _log(self, log: str) -> Path:
        return self.path / f"{log}.jsonl"


def _end_of_lines(path: Path, end: int, step: int) -> int:
    """Return the offset just after the last whole line before `end` whose step is at most `step`."""
    if not end:
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
        while end := log.rfind(b"\n", 0, end) + 1:
            start = log.rfind(b"\n", 0, end - 1) + 1
            with suppress(ValueError, LookupError, TypeError):
                if json.loads(log[start:end])["step"] <= step:
                    break
            end = start
    return end


def read_log(run: Path, log: str) -> list[dict[str, Any]]:
    """The whole lines of a log, which may be in the middle of being written."""
    path = run / f"{log}.jsonl"
    with reading(path):
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def logged_samples(run: Path) -> Iterator[dict[str, Any]]:
    """The lines of samples.jsonl, one at a time. An export has none, and the last may be cut short."""
    with suppress(OSError), (run / "samples.jsonl").open("rb") as lines:
        for line in lines:
            with suppress(ValueError):
                yield json.loads(line)
