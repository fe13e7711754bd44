"""Weighing the results of reward functions, and telling from them whether a reply is right."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from binac_fast.config.code import name_of, unwrapped
from binac_fast.errors import UserError
from binac_fast.problem import Grade, Problem
from binac_fast.rewards.calling import Caller, Result, RewardFunction
from binac_fast.rewards.score import Failure, Score, Verdict, encodable

ENVIRONMENT = "the environment"  # its name where it stands in a reward function's place


class WeightedRewards:
    """The weighted sum of reward functions. `accuracy` names the one that says whether a reply is right."""

    def __init__(
        self,
        functions: Sequence[RewardFunction],
        weights: Sequence[float] | None = None,
        names: Sequence[str] | None = None,
        accuracy: str | None = None,
        threshold: float | None = None,
    ) -> None:
        self.weights = [1.0] * len(functions) if weights is None else list(weights)
        if not functions:
            raise UserError("there is no reward function")
        if len(self.weights) != len(functions) or not all(map(math.isfinite, self.weights)):
            raise UserError(f"{len(functions)} reward functions need one finite weight each, got {self.weights}")
        self.names = distinct(names or list(map(name_of, functions)))
        if accuracy is not None and accuracy not in self.names:
            raise UserError(f"--accuracy-reward {accuracy} is none of the reward functions: {', '.join(self.names)}")
        built_in = {name: f for name, f in zip(self.names, functions, strict=True) if _is_built_in(f)}
        self.accuracy = [accuracy] if accuracy else self.names if len(functions) == 1 else _graders(built_in)
        self.all_built_in = len(built_in) == len(functions)
        self.threshold, self._built_in = threshold, list(built_in)
        # The functions whose numbers have been seen to be no verdicts. Only the trainer adds to it, when a step or an
        # evaluation is over and all ranks know the same, so it does not depend on the order of grading.
        self.no_verdicts: list[str] = []
        self.state = SimpleNamespace(global_step=0, max_steps=0)  # as much of TrainerState as reward schedules read
        self.metrics: dict[str, list[float]] = {}  # what the last call's functions gave to `log_metric`
        self._callers = list(map(Caller, functions, self.names))
        self._shared: dict[str, Any] = {
            "trainer_state": self.state,
            "log_metric": self._log_metric,
            "log_extra": lambda column, values: None,  # TRL's table of completions has no counterpart here
        }

    @property
    def has_accuracy(self) -> bool:
        doubted = self.threshold is None and {*self.accuracy, ENVIRONMENT}.intersection(self.no_verdicts)
        return bool(self.accuracy) and not doubted

    def is_right(self, name: str, score: Score) -> bool | None:
        """The function's own verdict, or else the threshold's, or else 1 for right and 0 for wrong."""
        if score.correct is not None:
            return score.correct
        if self.threshold is not None and name not in self._built_in:
            return score >= self.threshold
        return score == 1 if score in (0, 1) and name not in self.no_verdicts else None

    def check(self, problem: Problem) -> None:
        """Raise UserError if a function needs a column that the problem lacks. Calls none of them."""
        for caller in self._callers:
            caller.keywords([problem], [""], None, self._shared)

    def __call__(
        self, problems: Sequence[Problem], replies: Sequence[str], reply_ids: Sequence[Sequence[int]] | None = None
    ) -> list[Grade]:
        self.metrics = {}
        if not problems:
            return []
        table = [caller(problems, replies, reply_ids, **self._shared) for caller in self._callers]
        return [self._combine(results) for results in zip(*table, strict=True)]

    def _log_metric(self, name: str, value: float) -> None:
        if name == "step":
            raise UserError("a reward gives log_metric the name 'step', which the log has itself; choose another")
        self.metrics.setdefault(encodable(str(name)), []).append(float(value))

    def _combine(self, results: Sequence[Result]) -> Grade:
        if reasons := [result.reason for result in results if isinstance(result, Failure)]:
            return Grade(None, error=encodable("; ".join(reasons)))  # a sum that lacks a term fits in no group
        scores = {name: result for name, result in zip(self.names, results, strict=True) if isinstance(result, Score)}
        if not scores:
            return Grade(None)
        weights = dict(zip(self.names, self.weights, strict=True))
        deciding = {name: scores[name] for name in self.accuracy if name in scores}
        rights = {name: self.is_right(name, score) for name, score in deciding.items()}
        no_verdict = next((name for name, right in rights.items() if right is None), "")
        words = [score.feedback for score in scores.values() if score.feedback]
        return Grade(
            reward=math.fsum(weights[name] * score for name, score in scores.items()),
            correct=all(rights.values()) if rights and not no_verdict else None,
            parsed=all(score.parsed for score in (deciding or scores).values()),
            error=encodable("; ".join(score.error for score in scores.values() if score.error)),
            feedback=encodable("\n".join(text for text in words if not isinstance(text, Verdict))),
            verdict=encodable("\n".join(text for text in words if isinstance(text, Verdict))),
            scores={name: float(score) for name, score in scores.items()},
            no_verdict=no_verdict,
        )


def _is_built_in(function: RewardFunction) -> bool:
    return str(getattr(unwrapped(function), "__module__", "")).startswith("binac_fast.")


def distinct(names: Sequence[str]) -> list[str]:
    return [f"{name}_{names[: i + 1].count(name)}" if names.count(name) > 1 else name for i, name in enumerate(names)]


def _graders(built_in: dict[str, RewardFunction]) -> list[str]:
    """The judge counts only where there is no other."""
    return [name for name, function in built_in.items() if name_of(function).lower() != "judge"] or list(built_in)
