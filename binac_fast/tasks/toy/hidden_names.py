"""The base class of tasks whose answers hold names that only a checker's message shows."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import ClassVar, NamedTuple

from binac_fast.config.sparse import SPARSE_REWARD
from binac_fast.config.templates import fill
from binac_fast.problem import Problem
from binac_fast.tasks.toy.generated import GeneratedTask, turns


class Worked(NamedTuple):
    """A worked example in which a wrong attempt is put right."""

    problem: str
    attempt: str
    diagnostics: str
    feedback: str
    revision: str


class HiddenNamesTask(GeneratedTask):
    """Each question holds a number. The held-out questions have other numbers, and need the same names."""

    defaults: ClassVar = {
        "max_new_tokens": 20,
        "max_feedback_tokens": 8,
        "max_prompt_tokens": 2048,  # above a prompt's bytes, so that start-up need not tokenise them all
        "critique_template": "{diagnostics} Which one?",
        "revision_template": "{problem} {feedback}",
        "eval_size": 48,
        "steps": 130,
        "cpu": {"lr": 6e-4, "critic_lr": 1e-3},
        "cuda": {"lr": 2e-4, "critic_lr": 3e-4},  # for a model that is ten times as large
        "binac": SPARSE_REWARD | {"patience": 130},  # once most names are learnt, many steps in a row teach nothing
    }

    @abstractmethod
    def questions(self, numbers: Iterable[int]) -> Iterable[tuple[str, str]]:
        """Give every question that holds one of these numbers, with its answer."""

    @abstractmethod
    def worked(self) -> Iterable[Worked]:
        """Give the worked examples, which use none of the questions' names."""

    def problems(self) -> list[Problem]:
        return [self.problem(*pair) for pair in self.questions(range(20, 94))]

    def eval_problems(self) -> list[Problem]:
        return [self.problem(*pair) for pair in self.questions(range(94, 100))]

    def pose(self, question: str) -> Problem:
        return Problem(question, examples=self._turns)

    @cached_property
    def _turns(self) -> list[dict[str, str]]:
        """The worked examples in the turns that the run's method really reads, since a small model imitates them."""
        config, texts = self.config, []
        for example in self.worked():
            if not hasattr(config, "revision_turn"):  # only Bi-NAC has one
                texts += [example.problem, example.revision]
                continue
            texts += [example.problem, example.attempt]
            if config.critic == "diagnostics":
                example = example._replace(feedback=example.diagnostics)
            else:
                texts += [fill(config.critique_template, **example._asdict()), example.feedback]
            texts += [fill(config.revision_turn, **example._asdict()), example.revision]
        return turns(*texts)
