"""Statistics of groups of siblings. A score of None is left out of them."""

import statistics
from collections.abc import Iterable, Sequence
from typing import TypeVar

from binac_fast.errors import UserError
from binac_fast.types import Completion, Metrics

T = TypeVar("T")
Scores = Sequence[float | None]


def repeat(items: Iterable[T], times: int) -> list[T]:
    return [item for item in items for _ in range(times)]


def groups(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def rewards(completions: Iterable[Completion]) -> list[float | None]:
    return [completion.reward for completion in completions]


def accuracies(completions: Iterable[Completion]) -> list[float | None]:
    return [None if completion.correct is None else float(completion.correct) for completion in completions]


def is_right(completion: Completion) -> bool | None:
    """Whether training may treat the reply as right, or None if it was not graded for that."""
    grade = completion.grade
    if grade and grade.no_verdict:
        raise UserError(
            f"this method must know which replies are right, and {grade.no_verdict} gives rewards other than 0 and 1; "
            "give the least right one as --accuracy-threshold"
        )
    return None if grade is None or grade.correct is None else grade.correct and grade.parsed


def known(scores: Iterable[float | None]) -> list[float]:
    return [score for score in scores if score is not None]


def mean(scores: Iterable[float | None]) -> float | None:
    """The mean is rounded only once, so equal scores have an advantage of exactly 0."""
    values = known(scores)
    return statistics.mean(values) if values else None


def deviation(scores: Iterable[float | None]) -> float:
    values = known(scores)
    return statistics.stdev(values) if len(values) > 1 else 0.0


def leave_one_out(scores: Scores, size: int) -> list[float | None]:
    """For each score, the mean of the others in its group. Alone in its group, a score is its own baseline."""
    baselines = []
    for group in groups(scores, size):
        for index, score in enumerate(group):
            others = mean([*group[:index], *group[index + 1 :]])
            baselines.append(score if others is None else others)
    return baselines


def mean_rewards(completions: Sequence[Completion]) -> Metrics:
    """The metrics of the total reward, and of each reward function's score under TRL's name for it."""
    tables = [completion.grade.scores for completion in completions if completion.grade]
    names = dict.fromkeys(name for table in tables for name in table)
    parts = {f"rewards/{name}/mean": [table[name] for table in tables if name in table] for name in names}
    return {"reward": known(rewards(completions)), **parts}


def reward_metrics(completions: Sequence[Completion], size: int) -> Metrics:
    tied = [float(deviation(group) == 0) for group in groups(rewards(completions), size)]
    return {**mean_rewards(completions), "frac_reward_zero_std": tied}
