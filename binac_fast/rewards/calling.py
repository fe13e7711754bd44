"""Calling one reward function as TRL does, and checking what it returns."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from typing import Any

from binac_fast.errors import UserError, describe
from binac_fast.integrations.background import background_loop
from binac_fast.problem import Problem
from binac_fast.rewards.score import Failure, Results, Score, errors_of, watching_failures
from binac_fast.rewards.verl import from_verl, gold_answers

RewardFunction = Callable[..., Any]
Result = Score | Failure | None

_WANTED_MESSAGES = ("string indices must be integers", "'str' object has no attribute 'get'")


class Caller:
    def __init__(self, function: RewardFunction, name: str) -> None:
        self.name = name
        self._function = from_verl(function) if "solution_str" in inspect.signature(function).parameters else function
        self._messages = False  # it reads messages even where the prompt is text, as TRL's own functions do

    def check(self, problem: Problem, **shared: Any) -> None:
        self.keywords([problem], [""], None, shared)

    def __call__(
        self,
        problems: Sequence[Problem],
        replies: Sequence[str],
        reply_ids: Sequence[Sequence[int]] | None,
        **shared: Any,
    ) -> list[Result]:
        keywords = self.keywords(problems, replies, reply_ids, shared)
        try:
            with watching_failures() as failed:
                results = _finished(self._function(**keywords))
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            if not self._messages and str(error).startswith(_WANTED_MESSAGES):
                self._messages = True
                return self(problems, replies, reply_ids, **shared)
            cause = f", after a grader had failed: {_first_reason(failed)}" if failed else ""
            raise UserError(f"reward {self.name} raised {describe(error)}{cause}") from error
        scores = [self._score(value) for value in self._listed(results, len(problems))]
        errors = errors_of(results) if isinstance(results, Results) else _lost_errors(failed, scores)
        return [self._blamed(score, errors.get(i, "")) for i, score in enumerate(scores)]

    def keywords(
        self,
        problems: Sequence[Problem],
        replies: Sequence[str],
        reply_ids: Sequence[Sequence[int]] | None,
        shared: dict[str, Any],
    ) -> dict[str, Any]:
        """Those that the function takes, in lists of its own, since some edit them."""
        prompts = [_as_messages(p.prompt) if self._messages else deepcopy(p.prompt) for p in problems]
        names = dict.fromkeys(name for problem in problems for name in problem.columns)
        keywords = {name: [problem.columns.get(name) for problem in problems] for name in names} | {
            "prompts": prompts,
            "completions": [
                reply if isinstance(prompt, str) else [{"role": "assistant", "content": reply}]
                for prompt, reply in zip(prompts, replies, strict=True)
            ],
            "completion_ids": None if reply_ids is None else [list(ids) for ids in reply_ids],
            **shared,
        }
        if golds := gold_answers(keywords):
            keywords.setdefault("answer", golds)
        parameters = inspect.signature(self._function).parameters
        for name, parameter in parameters.items():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if not variadic and parameter.default is parameter.empty and name not in keywords:
                raise UserError(f"reward {self.name} needs a column `{name}`; it is given {', '.join(keywords)}")
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return keywords
        return {name: value for name, value in keywords.items() if name in parameters}

    def _listed(self, results: Any, count: int) -> Sequence[Any]:
        values = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(values, list | tuple):
            raise UserError(
                f"reward {self.name} must return a list with one reward per completion, not {type(values).__name__}"
            )
        if len(values) != count:
            raise UserError(f"reward {self.name} returned {len(values)} rewards for {count} completions")
        return values

    def _score(self, value: Any) -> Score | None:
        number, feedback = value, None
        if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], str):
            number, feedback = value
        if number is None:
            return None
        try:
            finite = math.isfinite(number)
        except (TypeError, ValueError, OverflowError):
            finite = False
        if not finite:
            shown = " ".join(repr(value).split())[:60]
            raise UserError(
                f"reward {self.name} returned {shown}; expected a finite number, None or (number, feedback)"
            )
        score = number if isinstance(number, Score) else Score(number)
        return Score(score, score.parsed, feedback or score.feedback, score.error, score.correct)

    def _blamed(self, score: Score | None, reason: str) -> Result:
        """A number that a wrapper gave in a failure's place stands, and is counted as an error."""
        if score is None:
            return Failure(f"{self.name}: {reason}") if reason else None
        if reason := reason or score.error:
            score.error = f"{self.name}: {reason}"
        return score


def _as_messages(prompt: Any) -> Any:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else deepcopy(prompt)


def _first_reason(failed: Sequence[Results[Any]]) -> str:
    return next(iter(failed[0].errors.values()))


def _lost_errors(failed: Sequence[Results[Any]], scores: Sequence[Score | None]) -> dict[int, str]:
    """The failures behind a wrapper's list. Where they cannot be placed, any None in it may be one."""
    missing = [i for i, score in enumerate(scores) if score is None]
    if all(len(results) == len(scores) for results in failed):
        errors = {i: reason for results in failed for i, reason in results.errors.items()}
        if not missing or not errors or errors.keys() <= set(missing):
            return errors
    return dict.fromkeys(missing, _first_reason(failed))


def _finished(results: Any) -> Any:
    if not inspect.isawaitable(results):
        return results
    results = asyncio.run_coroutine_threadsafe(_wait(results), background_loop("rewards")).result()
    if isinstance(results, SystemExit):
        raise results
    return results


async def _wait(results: Awaitable[Any]) -> Any:
    try:
        return await results
    except SystemExit as error:
        return error
