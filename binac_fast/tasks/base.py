"""A task from outside the package, as a class."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from binac_fast.config import Config
from binac_fast.config.code import find_class, is_own
from binac_fast.config.fields import Named
from binac_fast.errors import UserError
from binac_fast.problem import Problem
from binac_fast.tasks.split import Entry, disjoint_task, fingerprint, hold_out
from binac_fast.tasks.task import Task, TaskOptions


class TaskDefinition(ABC):
    """Problems and their reward."""

    Config: ClassVar[type[Config]] = Config  # a subclass's new fields become settings
    defaults: ClassVar[dict[str, Any]] = {}  # for the other settings

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def problems(self) -> Iterable[Problem]:
        """The same ones on every call and in every process."""

    def eval_problems(self) -> Iterable[Problem] | None:
        """None holds out a share of `problems`."""
        return None

    @abstractmethod
    def reward(self, *arguments: Any, **columns: Any) -> Any:
        """In TRL's convention: it gets `completions`, `prompts` and each column as keywords."""

    def diagnose(self, problem: Problem, reply: str) -> str:
        """What a critic may read about a reply: only what would also be known at test time."""
        return ""

    def pose(self, question: str) -> Problem:
        """A free question, worded as the task words its own."""
        return Problem(question)


@dataclass(frozen=True)
class OwnTask:
    """It offers what a built-in task's module does. All but `defaults` need the run's config."""

    kind: type[TaskDefinition]
    config: Config | None = None

    @cached_property
    def _definition(self) -> TaskDefinition:
        assert self.config is not None
        return self.kind(self.config)

    def defaults(self, device: str) -> dict[str, Any]:
        return dict(self.kind.defaults)

    def load(self, options: TaskOptions) -> Task:
        options.refuse_data(self.kind.__name__)
        task, raw = self._definition, options.raw_prompts
        if (test := task.eval_problems()) is None:
            sets = hold_out(self._entries(task.problems(), "problems", raw))
        else:
            train = self._entries(task.problems(), "problems", raw) if options.training else []
            sets = train, self._entries(test, "eval_problems", raw)
        diagnose = self._diagnose if self.kind.diagnose is not TaskDefinition.diagnose else None
        return replace(disjoint_task(*sets, options), reward=task.reward, diagnose=diagnose)

    def pose(self, question: str) -> Problem:
        if not isinstance(problem := self._definition.pose(question), Problem):
            raise UserError(f"{self.kind.__name__}.pose gave {problem!r:.60}, which is no Problem")
        return problem

    def diagnose_posed(self, unsafe_code: bool, problems: Sequence[Problem], replies: Sequence[str]) -> list[str]:
        return self._diagnose(problems, replies)

    def _diagnose(self, problems: Sequence[Problem], replies: Sequence[str]) -> list[str]:
        return [self._definition.diagnose(*pair) for pair in zip(problems, replies, strict=True)]

    def _entries(self, problems: Iterable[Problem], function: str, raw: bool) -> list[Entry]:
        from binac_fast.data import RowError
        from binac_fast.data.prompts import as_prompt

        where = f"{self.kind.__name__}.{function}"
        entries: list[Entry] = []
        for problem in problems if isinstance(problems, Iterable) else [problems]:
            if not isinstance(problem, Problem):
                raise UserError(f"{where} gave {problem!r:.60}, which is no Problem")
            if problem.environment:
                raise UserError(f"{where} gave a problem with an environment; name that with --env instead")
            try:
                prompt = as_prompt(problem.prompt, raw)
            except RowError as error:
                raise UserError(f"{where}, problem {len(entries) + 1}: {error}") from None
            entries.append(Entry(replace(problem, prompt=prompt), fingerprint(prompt)))
        if not entries:
            raise UserError(f"{where} gave no problem")
        return entries


def own_task(name: str) -> OwnTask:
    if isinstance(name, Named) and isinstance(name.value, OwnTask):
        return name.value
    kind = find_class(name, "task", TaskDefinition)  # type: ignore[type-abstract]
    for setting, field in Config.model_fields.items():
        if kind.Config.model_fields[setting].default != field.default:
            raise UserError(f"{kind.__name__}.Config redefines {setting}; give its value in {kind.__name__}.defaults")
    return OwnTask(kind)


def with_own_task(config: Config) -> Config:
    """The config, whose `task` now carries all that loading and posing need."""
    if not is_own(config.task):
        return config
    return config.model_copy(update={"task": Named(config.task, replace(own_task(config.task), config=config))})
