"""What one case measured. It is saved after every entry, so a run that is cut short loses little."""

import json
import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from bench.timing import Stopwatch, release_memory
from bench.workloads import Table, Workload
from binac_fast.errors import first_line

T = TypeVar("T")
Settings = Mapping[str, Callable[[], Any]]
OURS = "binac-fast"


@dataclass
class Record:
    """A case's JSON file."""

    case: str
    table: Table
    machine: dict[str, str]
    command: str
    notes: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # of every side and setting
    lines: dict[str, dict[str, Any]] = field(default_factory=dict)  # by a key of LINES: ours, other, name
    phases: dict[str, dict[str, float]] = field(default_factory=dict)  # seconds, by side and phase
    checks: dict[str, tuple[float, float]] = field(default_factory=dict)  # a difference and its limit
    skipped: dict[str, str] = field(default_factory=dict)  # a peer's setting, and why it did not run
    errors: list[str] = field(default_factory=list)
    finished: bool = False
    tiny: bool = False  # its times mean nothing

    def ratio(self, key: str) -> float:
        return self.lines[key]["other"] / self.lines[key]["ours"]


@dataclass(frozen=True)
class Figure:
    name: str
    value: float


class Sheet:
    def __init__(self, work: Workload, record: Record, folder: Path, benchmark: Any = None) -> None:
        self.work, self.record, self.benchmark = work, record, benchmark
        self.path = folder / work.table / f"{record.case}.json"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.save()

    def save(self) -> None:
        draft = self.path.with_suffix(".tmp")  # the process may be killed at any time
        draft.write_text(json.dumps(asdict(self.record), indent=2) + "\n", encoding="utf-8")
        draft.replace(self.path)

    def note(self, *texts: str) -> None:
        self.record.notes += [text for text in texts if text not in self.record.notes]

    def enter(self, name: str, seconds: float) -> Figure:
        self.record.seconds[name] = seconds
        self.save()
        return Figure(name, seconds)

    def time(self, name: str, function: Callable[[], Any], setup: Callable[[], Any] = lambda: None) -> Stopwatch:
        """Time our side. The headline, named OURS, also goes into pytest-benchmark's own records."""
        watch = Stopwatch(self.work, function, setup).start().repeat(self.benchmark if name == OURS else None)
        self.enter(name, watch.seconds)
        return watch

    def attempt(self, peer: str, settings: Mapping[str, Callable[[], T]]) -> dict[str, T]:
        """The result of each setting that runs here. It is an error if some raise and none runs."""
        results, failed = {}, False
        for setting, function in settings.items():
            name = f"{peer}, {setting}"
            if not re.search(self.work.settings, name):
                self.record.skipped[name] = "left out by --settings"
                continue
            try:
                results[name] = function()
            except ModuleNotFoundError as error:
                self.record.skipped[name] = f"{error.name} is not installed"
            except Exception as error:  # one setting may run out of memory, or be refused by this device
                traceback.print_exc()
                self.record.skipped[name], failed = f"{type(error).__name__}: {first_line(error)}", True
            self.save()
            if self.work.cuda:
                release_memory(self.work)
        if failed and not results:
            self.record.errors.append(f"no setting of {peer} ran")
        return results

    def best(
        self,
        peer: str,
        settings: Settings,
        check: Callable[[str, Any], None] | None = None,
        trials: Settings | None = None,
    ) -> Figure | None:
        """The peer at its fastest setting. `trials` are smaller stand-ins by which to choose it."""

        def starter(setting: str) -> Callable[[], tuple[str, Stopwatch]]:
            return lambda: (setting, Stopwatch(self.work, (trials or settings)[setting]).start())

        tried = self.attempt(peer, {setting: starter(setting) for setting in settings})
        if not tried:
            return None
        name = min(tried, key=lambda name: tried[name][1].seconds)
        watches = {name: watch for name, (_, watch) in tried.items()}
        if trials:
            watches = {name: Stopwatch(self.work, settings[tried[name][0]]).start()}
        if not trials or watches[name].seconds < self.work.seconds:  # otherwise the trials have warmed it up
            watches[name].repeat()
        for each, watch in watches.items():
            self.enter(each, watch.seconds)
            if check:
                check(each, watch.result)
        return Figure(name, watches[name].seconds)

    def line(self, key: str, ours: float, *others: Figure | None) -> None:
        """A line of the table: ours against the best of the others that ran."""
        other = min(filter(None, others), key=lambda figure: figure.value, default=None)
        self.record.lines[key] = {"ours": ours, "other": other and other.value, "name": other and other.name}
        self.save()

    def require(self, what: str, difference: float, limit: float) -> None:
        self.record.checks[what] = difference, limit
        if not difference <= limit:
            self.record.errors.append(f"{what}: off by {difference:.3g}, limit {limit:g}")
        self.save()

    def agree(self, what: str, ours: Tensor, theirs: Tensor, *, whole_model: bool = False) -> None:
        """In relative L2 norm. In bf16 both sides round, and through a whole model the errors add up."""
        limit = 1e-3 if self.work.dtype == torch.float32 else 0.15 if whole_model else 0.03
        ours, theirs = (tensor.detach().to("cpu", torch.float64) for tensor in (ours, theirs))
        self.require(what, float((ours - theirs).norm() / theirs.norm()), limit)
