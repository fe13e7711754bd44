"""The runs' results by task and arm, and the comparisons between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from study.design import ARMS, Design, Trial
from study.trial import Result


@dataclass(frozen=True)
class Findings:
    """Those on one task."""

    task: str
    time: str  # the log's name for the seconds that count
    untrained: Result
    arms: dict[str, list[Result]]  # by seed

    @property
    def equal_time(self) -> float:
        """The longest time for which every run has trained."""
        return min(run.final[self.time] for runs in self.arms.values() for run in runs)

    def at_equal_time(self, run: Result) -> float:
        """The attempt's accuracy, interpolated between the run's evaluations."""
        points = [self.untrained.final, *run.points]
        times, accuracies = ([point[name] for point in points] for name in (self.time, "attempt_accuracy"))
        return float(np.interp(self.equal_time, times, accuracies))


def collect(design: Design, read: Callable[[Trial], Result]) -> list[Findings]:
    return [
        Findings(
            task,
            design.time,
            read(design.untrained(task)),
            {arm: [read(design.arm(task, arm, seed)) for seed in design.arm_seeds] for arm in ARMS},
        )
        for task in design.tasks
    ]


def lead(runs: Sequence[Result], others: Sequence[Result]) -> int:
    """1 if every one of the runs ends above all the others, -1 if below them all, and 0 if they overlap."""
    ours, theirs = ([run.final["accuracy"] for run in side] for side in (runs, others))
    return (min(ours) > max(theirs)) - (max(ours) < min(theirs))
