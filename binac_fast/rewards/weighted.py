"""Weighing the results of reward functions, and telling from them whether a reply is right."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from binac_fast.config.code import name_of, unwrapped
from binac_fast.errors import UserError
from binac_fast.problem import Grade, Problem
from binac_fast.rewards.calling import Caller, Result, RewardFunction
from binac_fast.rewards.score import Failure, Results, Score, Verdict, encodable

ENVIRONMENT = "the environment"  # used in place of a reward function's name when an environment gives the rewards
Logged = dict[str, list[float]]  # the values that reward functions gave to `log_metric`, by name


def judge(verdicts: Sequence[Score | Failure] = ()) -> Results[Score]:
    """The reward function behind `--reward judge`. The rollout has already asked the judge, and passes its verdicts.

    The judge's comments are dropped, because it has read the gold answer and the critic must not learn it.
    """
    return Results(verdict if isinstance(verdict, Failure) else Score(verdict) for verdict in verdicts)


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
        self.no_verdicts: list[str] = []  # the functions that have given a reward other than 0 and 1
        self._functions, self._callers = list(functions), list(map(Caller, functions, self.names))

    @property
    def has_accuracy(self) -> bool:
        """Whether some function can tell which replies are right."""
        doubted = self.threshold is None and {*self.accuracy, ENVIRONMENT}.intersection(self.no_verdicts)
        return bool(self.accuracy) and not doubted

    def note_no_verdicts(self, names: Iterable[str]) -> None:
        """Stop reading a reward of 1 from these functions as right, since they have given other numbers too.

        Call it between steps, with what all ranks saw, so that no grade depends on the order of grading.
        """
        self.no_verdicts = sorted({*self.no_verdicts, *names})

    def is_right(self, name: str, score: Score) -> bool | None:
        """Decide by the function's own verdict, else by the threshold, else by a reward of 1 or 0. None if none can."""
        if score.correct is not None:
            return score.correct
        if self.threshold is not None and name not in self._built_in:
            return score >= self.threshold
        return score == 1 if score in (0, 1) and name not in self.no_verdicts else None

    def check(self, problem: Problem) -> None:
        """Raise UserError if a function needs a column that the problem lacks. Calls none of them."""
        for caller in self._callers:
            caller.keywords([problem], [""], None, _trainer_keywords(0, 0, {}))

    def __call__(
        self,
        problems: Sequence[Problem],
        replies: Sequence[str],
        reply_ids: Sequence[Sequence[int]] | None = None,
        *,
        verdicts: Sequence[Score | Failure] = (),
        steps_done: int = 0,
        max_steps: int = 0,
        logged: Logged | None = None,
    ) -> list[Grade]:
        """Grade each reply. `verdicts` are the judge's, and `logged` collects what functions give to `log_metric`."""
        if not problems:
            return []
        shared = _trainer_keywords(steps_done, max_steps, {} if logged is None else logged)
        table = [
            caller(problems, replies, reply_ids, **({"verdicts": verdicts} if function is judge else shared))
            for function, caller in zip(self._functions, self._callers, strict=True)
        ]
        return [self._combine(results) for results in zip(*table, strict=True)]

    def _combine(self, results: Sequence[Result]) -> Grade:
        if reasons := [result.reason for result in results if isinstance(result, Failure)]:
            # A sum that lacks a term cannot be compared with the rest of its group.
            return Grade(None, error=encodable("; ".join(reasons)))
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


def _trainer_keywords(steps_done: int, max_steps: int, logged: Logged) -> dict[str, Any]:
    """The keywords through which TRL lets a reward function read the trainer's progress and write to its log."""
    return {
        "trainer_state": SimpleNamespace(global_step=steps_done, max_steps=max_steps),
        "log_metric": partial(_log_metric, logged),
        "log_extra": lambda column, values: None,  # TRL's table of completions has no counterpart here
    }


def _log_metric(logged: Logged, name: str, value: float) -> None:
    if name == "step":
        raise UserError("a reward gives log_metric the name 'step', which the log has itself; choose another")
    logged.setdefault(encodable(str(name)), []).append(float(value))


def _is_built_in(function: RewardFunction) -> bool:
    return str(getattr(unwrapped(function), "__module__", "")).startswith("binac_fast.")


def distinct(names: Sequence[str]) -> list[str]:
    """Number the names that occur more than once, as in `check_1` and `check_2`."""
    return [f"{name}_{names[: i + 1].count(name)}" if names.count(name) > 1 else name for i, name in enumerate(names)]


def _graders(built_in: dict[str, RewardFunction]) -> list[str]:
    """Name the built-in graders that accuracy follows. The judge is among them only if there is no other."""
    return [name for name, function in built_in.items() if name_of(function).lower() != "judge"] or list(built_in)
