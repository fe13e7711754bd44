"""The numbers of a report: curves, totals, and which runs are seeds of one another."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from binac_fast.config import Config, marked
from binac_fast.config.public import public_names, shown_settings
from binac_fast.errors import UserError
from binac_fast.methods import METHODS, config_class
from binac_fast.runs.disk import read_json
from binac_fast.runs.folder import read_log
from binac_fast.runs.records import Line, comparable

AXES = ("step", "generated_tokens", "train_time")
SAME_FAMILY = {"seed", "save_every", "keep_checkpoints", "report_to"}
MOST_LABEL_CHARACTERS = 60


@dataclass(frozen=True)
class Logs:
    folder: Path
    settings: dict[str, Any]
    shown: dict[str, Any]  # the same without what is private, since a page gets passed on
    metrics: list[Line]
    evaluations: list[Line]

    @classmethod
    def read(cls, folder: Path) -> "Logs":
        if not (folder / "config.json").is_file() or not (folder / "metrics.jsonl").is_file():
            raise UserError(f"{folder} is not a run's folder, which holds config.json and metrics.jsonl")
        config = read_json(folder / "config.json")
        method = config.get("method")
        public = read_json(folder / "origin.json").get("public") if (folder / "origin.json").exists() else None
        public = public or public_names(config_class(method) if method in tuple(METHODS) else Config)
        # A report imports no method of the user's own, and such a method may extend any built-in one.
        code = {name for built_in in METHODS for name in marked(config_class(built_in), code=True)}
        shown = shown_settings(config, public, code)
        return cls(folder, config, shown, _lines(folder, "metrics"), comparable(_lines(folder, "eval")))


def curves(lines: Sequence[Line], width: int) -> dict[str, Any]:
    """A point is the mean over `width` steps, placed at the last of them. A value that is missing is null."""
    points = [list(group) for _, group in groupby(lines, lambda line: -(-line["step"] // width))]
    names = dict.fromkeys(name for line in lines for name, value in line.items() if finite(value) and name not in AXES)
    return {
        "axes": {axis: [_mean([point[-1].get(axis)]) for point in points] for axis in AXES},
        "values": {name: [_mean(line.get(name) for line in point) for point in points] for name in names},
        "intervals": {
            name: [point[-1].get(f"{name}_interval") for point in points]
            for name in names
            if f"{name}_interval" in lines[-1]
        },
    }


def totals(run: Logs) -> dict[str, Any]:
    def sums(*names: str) -> list[float]:
        """Over the steps that have them all: what a rollout server computed, for one, is not known."""
        lines = [line for line in run.metrics if all(finite(line.get(name)) for name in names)]
        return [sum(line[name] for line in lines) for name in names]

    phases = dict.fromkeys(name for line in run.metrics for name in line if name.startswith("time/"))
    return {
        "time": {name.removeprefix("time/"): sums(name)[0] for name in phases},
        "tokens": {name: sums(f"tokens/{name}", f"tokens/{name}_computed") for name in ("context", "update")},
    }


def families(runs: Sequence[Logs], names: Sequence[str]) -> list[dict[str, Any]]:
    """Runs whose settings differ only by seed, labelled by what sets them apart from the other runs."""
    kinds = [{name: value for name, value in run.settings.items() if name not in SAME_FAMILY} for run in runs]
    members: dict[int, list[int]] = {}
    for index, kind in enumerate(kinds):
        members.setdefault(kinds.index(kind), []).append(index)
    labels = [_label(kinds[first], kinds, runs[first].shown) for first in members]
    if len(set(labels)) < len(labels) or max(map(len, labels)) > MOST_LABEL_CHARACTERS:
        labels = [names[first] for first in members]
    return [{"label": label, "runs": indices} for label, indices in zip(labels, members.values(), strict=True)]


def _label(kind: dict[str, Any], kinds: Sequence[dict[str, Any]], shown: dict[str, Any]) -> str:
    """Each method has defaults of its own, so settings are compared only within a method."""
    peers = [other for other in kinds if other.get("method") == kind.get("method")]
    apart = [
        f"{name}={shown[name]}"
        for name, value in kind.items()
        if any(other.get(name) != value for other in (kinds if name in ("model", "task") else peers))
    ]
    return " ".join([str(shown.get("method")), *apart])


def _lines(folder: Path, log: str) -> list[Line]:
    lines = read_log(folder, log)
    for number, line in enumerate(lines, 1):
        if not isinstance(line, dict) or not isinstance(line.get("step"), int):
            raise UserError(f"cannot read {folder / log}.jsonl: line {number} has no step")
    return lines


def finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _mean(values: Iterable[Any]) -> float | None:
    known = list(filter(finite, values))
    return float(f"{sum(value / len(known) for value in known):.9g}") if known else None
