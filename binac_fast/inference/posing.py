"""A caller's prompt, in the form of a run's training prompts."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from binac_fast.data import RowError
from binac_fast.data.prompts import as_messages
from binac_fast.errors import UserError
from binac_fast.problem import Messages, Problem
from binac_fast.runs.form import PromptForm
from binac_fast.runs.start import Start
from binac_fast.tasks import pose
from binac_fast.tasks.interactive import in_environment

Prompt = str | Messages
_SLOT = "\0"  # stands for the question, to find the task's words around it


class _Parts(NamedTuple):
    system: Messages
    history: Messages  # or worked examples
    question: dict[str, Any]
    start: Messages  # of the reply

    @classmethod
    def of(cls, turns: Messages) -> "_Parts":
        system = turns[:1] if turns[0]["role"] == "system" else []
        start = turns[-1:] if turns[-1]["role"] == "assistant" else []
        *history, question = turns[len(system) : len(turns) - len(start)]
        return cls(system, history, question, start)


class Poser:
    def __init__(self, start: Start) -> None:
        self.env, self.raw = start.config.env, start.config.raw_prompts
        self._form = start.origin.form or PromptForm()
        self.task = "mbpp" if start.config.task == "custom" and self._form.code else start.config.task

    def pose(self, prompt: Prompt, columns: Mapping[str, Any] | None = None) -> Problem:
        """The last user turn is the question. `columns` are for an environment."""
        own = _Parts.of(_turns(prompt))
        text = own.question["content"]
        problem = self._worded(text) if own.question["role"] == "user" else Problem(text)
        if columns and self.env:
            problem = replace(problem, columns=columns)
        if not (own.system or own.history or own.start):
            return self.surround(problem)
        if problem.environment:
            raise UserError(f"the task {self.task} is a game, and takes one user turn")
        trained = self._form.around(problem)
        posed = Problem(trained.prompt).messages if isinstance(trained.prompt, str) else trained.prompt
        usual = _Parts.of([*trained.examples, *posed])
        turns = [
            *(own.system or usual.system),
            *([] if own.history[: len(usual.history)] == usual.history else usual.history),
            *own.history,
            own.question | {"content": usual.question["content"]},
            *(own.start or usual.start),
        ]
        return self._played(replace(trained, prompt=turns, examples=()))

    def surround(self, problem: Problem) -> Problem:
        """For a problem that is in its task's wording already."""
        return self._played(self._form.around(replace(problem, raw=self.raw)))

    def _worded(self, question: str) -> Problem:
        """A question that has the task's words around it does not get them twice."""
        before, after = self._wording
        if question.startswith(before) and question.endswith(after):
            question = question.removeprefix(before).removesuffix(after)
        return pose(self.task, question)

    @cached_property
    def _wording(self) -> tuple[str, str]:
        with suppress(Exception):  # a task may take only questions of its own kind
            before, after = pose(self.task, _SLOT).messages[-1]["content"].split(_SLOT)
            return before, after
        return "", ""

    def _played(self, problem: Problem) -> Problem:
        if not self.env:
            return problem
        played = in_environment(problem, self.env)
        instructed = problem.prompt[:1] == self._form.before[:1]  # the trained system turn holds the instructions
        return replace(played, prompt=problem.prompt) if instructed else played


def _turns(prompt: Prompt) -> Messages:
    if isinstance(prompt, str):
        if not prompt.strip():
            raise UserError("the question is empty")
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple):
        raise UserError(f"a prompt is a string or a list of messages, not {prompt!r:.60}")
    try:
        return as_messages(list(prompt))
    except RowError as error:
        raise UserError(str(error)) from None
