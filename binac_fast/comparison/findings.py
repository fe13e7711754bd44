"""Each arm's mean and deviation over its seeds, and its paired difference from the first arm."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

from scipy.special import stdtrit

from binac_fast.comparison.arms import Arm
from binac_fast.comparison.results import CLOCKS, COSTS, SCORES, TOKENS, Reading, Result
from binac_fast.runs.records import Line

PAIRED = ("attempt_accuracy", "accuracy")


@dataclass(frozen=True)
class Finding:
    """The arms of one task, all read at one point of their training."""

    task: str
    point: Literal["equal tokens", "equal time", "end"]
    amount: float | None  # the tokens or seconds that are equal
    clock: str
    arms: Sequence[Arm]
    readings: Sequence[Mapping[int, Reading]]  # for each arm, by seed


def on_task(task: str, arms: Sequence[Arm], clock: str) -> list[Finding]:
    """Read the arms at equal tokens, at equal time, and at each run's own end."""
    runs = [run for arm in arms for run in arm.runs]

    def at_equal(point: Literal["equal tokens", "equal time"], cost: str) -> Finding:
        amount = common_reach(runs, cost)
        readings = [{run.seed: run.at(cost, amount) for run in arm.runs} for arm in arms]
        return Finding(task, point, amount, clock, arms, readings)

    ends = [{run.seed: Reading(run.evaluations[-1]) for run in arm.runs} for arm in arms]
    equal = [at_equal("equal tokens", TOKENS), at_equal("equal time", CLOCKS[clock])]
    return [*equal, Finding(task, "end", None, clock, arms, ends)]


def common_reach(runs: Sequence[Result], cost: str) -> float:
    """Return the greatest cost at which every run's accuracy is known. A stalled run's is known past its end."""
    reaches = [run.reach(cost) for run in runs]
    return min((reach for reach, run in zip(reaches, runs, strict=True) if not run.stalled), default=max(reaches))


def mean_interval(values: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    """Return Student's 95% interval for the mean. A single value gives none."""
    if len(values) < 2:
        return None, None
    half = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half, fmean(values) + half


def summary(finding: Finding, index: int) -> Line:
    """Return an arm's row of comparison.csv. A figure that does not exist for the arm is absent or None."""
    arm, readings, baseline = finding.arms[index], finding.readings[index], finding.readings[0]
    row = _place(finding, arm) | {"seeds": len(readings)}
    row |= {kind: sum(reading.kind == kind for reading in readings.values()) for kind in ("interpolated", "held")}
    starts = [run.evaluations[0] for run in arm.runs]
    if all(start["step"] == 0 for start in starts):
        row["untrained_accuracy"] = fmean(start["attempt_accuracy"] for start in starts)
    paired = [seed for seed in readings if seed in baseline] if index else []
    row["pairs"] = len(paired) if index else None
    for name in (*SCORES, *COSTS):
        if not all(name in reading.values for reading in readings.values()):
            continue
        values = [reading.values[name] for reading in readings.values()]
        row[name] = fmean(values)
        if name in SCORES:
            row[f"{name}_std"] = stdev(values) if len(values) > 1 else None
        if name in PAIRED and paired:
            differences = [readings[seed].values[name] - baseline[seed].values[name] for seed in paired]
            row[f"{name}_difference"] = fmean(differences)
            row[f"{name}_difference_low"], row[f"{name}_difference_high"] = mean_interval(differences)
    return row


def arm_rows(findings: Sequence[Finding]) -> list[Line]:
    return [summary(finding, index) for finding in findings for index in range(len(finding.arms))]


def run_rows(findings: Sequence[Finding]) -> list[Line]:
    """Return the rows of comparison-runs.csv: every run's own figures, from which the means were taken."""
    return [
        _place(finding, arm) | {"seed": seed, "reading": reading.kind} | reading.values
        for finding in findings
        for arm, readings in zip(finding.arms, finding.readings, strict=True)
        for seed, reading in readings.items()
    ]


def _place(finding: Finding, arm: Arm) -> Line:
    return {"task": finding.task, "at": finding.point, "amount": finding.amount, "arm": arm.name}
