"""A caller's prompt, in the form of a run's training prompts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from binac_fast.errors import UserError
from binac_fast.problem import Messages, Problem
from binac_fast.runs.form import PromptForm
from binac_fast.runs.start import Start
from binac_fast.tasks import is_multi_turn, pose
from binac_fast.tasks.interactive import in_environment
from binac_fast.tasks.readers import RowError
from binac_fast.tasks.readers.prompts import as_prompt

Prompt = str | Messages
_SLOT = "\0"  # stands for the question, to find the task's words around it


class Poser:
    def __init__(self, start: Start) -> None:
        self._env, self._form = start.config.env, start.origin.form or PromptForm()
        self.task = "mbpp" if start.config.task == "custom" and self._form.code else start.config.task

    def pose(self, prompt: Prompt, columns: Mapping[str, Any] | None = None) -> Problem:
        """The last user turn is the question. `columns` are for an environment."""
        turns = _turns(prompt)
        system = turns[:1] if turns[0]["role"] == "system" else []
        start = turns[-1:] if turns[-1]["role"] == "assistant" else []
        *history, question = turns[len(system) : len(turns) - len(start)]
        problem = self._worded(question["content"]) if question["role"] == "user" else Problem(question["content"])
        if columns and self._env:
            problem = replace(problem, columns=columns)
        if not (system or history or start):
            return self.surround(problem)
        if not isinstance(problem.prompt, str):
            raise UserError(f"the task {self.task} is a game, and takes one user turn")
        lead = list(problem.examples) or self._form.before
        examples = [turn for turn in lead if turn["role"] != "system"]
        turns = [
            *(system or [turn for turn in lead if turn["role"] == "system"]),
            *([] if history[: len(examples)] == examples else examples),
            *history,
            question | {"content": problem.prompt},
            *(start or self._form.after),
        ]
        return self._played(replace(problem, prompt=turns, examples=(), tools=self._form.tools))

    def surround(self, problem: Problem) -> Problem:
        """For a problem that is in its task's wording already."""
        return self._played(self._form.around(problem))

    def _worded(self, question: str) -> Problem:
        """A question that has the task's words around it does not get them twice."""
        if not is_multi_turn(self.task) and isinstance(wording := pose(self.task, _SLOT).prompt, str):
            before, _, after = wording.partition(_SLOT)
            if question.startswith(before) and question.endswith(after):
                question = question.removeprefix(before).removesuffix(after)
        return pose(self.task, question)

    def _played(self, problem: Problem) -> Problem:
        if not self._env:
            return problem
        played = in_environment(problem, self._env)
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
        return cast(Messages, as_prompt(list(prompt)))
    except RowError as error:
        raise UserError(str(error)) from None
