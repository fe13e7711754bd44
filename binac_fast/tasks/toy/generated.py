"""The base classes and helpers of the generated tasks."""

import re
import zlib
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from binac_fast.data.split import Split, wordings
from binac_fast.problem import Problem
from binac_fast.rewards import Score
from binac_fast.rewards.columns import Texts, rows
from binac_fast.tasks.base import TaskDefinition

HELD_OUT_SHARE = 5  # one key in this many is held out


class GeneratedTask(TaskDefinition):
    """A task that keeps its two sets apart by construction, so both are used as they are and in their own order."""

    examples: ClassVar[Sequence[dict[str, str]]] = ()  # worked turns; override `pose` if they depend on the config

    @abstractmethod
    def eval_problems(self) -> Iterable[Problem]: ...

    def pose(self, question: str) -> Problem:
        return Problem(question, examples=self.examples)

    def problem(self, question: str, answer: str) -> Problem:
        """Pose the question, and give it the column `answer`."""
        return replace(self.pose(question), columns={"answer": answer})

    def split_problems(self, training: bool) -> Split:
        train, test = list(self.problems()) if training else [], list(self.eval_problems())
        return Split(train, test[: self.config.eval_size], {}, wordings(test))


class KeyedTask(GeneratedTask):
    """A generated task that is split by a hash of each problem's key, so problems with one key share a side."""

    @abstractmethod
    def keyed_problems(self) -> Iterable[tuple[str, Problem]]: ...

    def problems(self) -> list[Problem]:
        return [problem for held_out, problem in self._assigned if not held_out]

    def eval_problems(self) -> list[Problem]:
        return list({str(problem.prompt): problem for held_out, problem in self._assigned if held_out}.values())

    @cached_property
    def _assigned(self) -> list[tuple[bool, Problem]]:
        return [(zlib.crc32(key.encode()) % HELD_OUT_SHARE == 0, problem) for key, problem in self.keyed_problems()]


def turns(*texts: str) -> list[dict[str, str]]:
    """Make a conversation in which the user and the assistant alternate, and the user starts."""
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def exact_scores(completions: Texts, answer: Sequence[str], form: re.Pattern[str]) -> list[Score]:
    """A reply is right only if all of it equals the answer. It counts as parsed if it matches `form`."""
    pairs = [(reply.strip(), gold) for reply, gold in rows(completions, answer=answer)]
    return [Score(reply == gold, parsed=bool(form.fullmatch(reply))) for reply, gold in pairs]
