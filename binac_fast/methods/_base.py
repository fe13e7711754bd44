"""What the trainer asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

from binac_fast.rewards.grading import Assessor
from binac_fast.config import Config
from binac_fast.errors import UserError
from binac_fast.types import Metrics, Policy, Rollout, Sample
from binac_fast.methods._groups import mean_rewards
from binac_fast.problem import Messages, Problem
from binac_fast.engine.ranks import World
from binac_kernels.head import Objective

C = TypeVar("C", bound=Config)


class Method(ABC, Generic[C]):
    """Deals in messages and rewards. Under torchrun each rank calls it with its own problems, which may be none."""

    Config: ClassVar[type[Config]]
    multi_turn: ClassVar[bool] = False  # whether it can play a problem that has an environment
    reads_verdicts: ClassVar[bool] = False  # whether training must know, and may say, which replies are right

    def __init__(self, config: C, policy: Policy, assessor: Assessor, world: World) -> None:
        self.config, self.policy, self.assessor, self.world = config, policy, assessor, world
        if self.reads_verdicts and assessor.task.train and not assessor.has_accuracy:
            raise UserError(
                f"{config.method} must know which replies are right; "
                f"give --accuracy-reward with one of {', '.join(assessor.grader.names)}"
            )

    @abstractmethod
    def collect(self, problems: Sequence[Problem], step: int) -> Rollout:
        """The samples, updates and metrics of a training step, counted from 1. The metrics include `reward`."""

    def evaluate(self, problems: Sequence[Problem]) -> Rollout:
        """Metrics named `accuracy` or `*_accuracy` hold a 0, a 1 or None for each problem, in order."""
        samples = self.attempt(problems, self.config.evaluation_temperature)
        return Rollout(samples, mean_rewards(samples) | self.accuracy("accuracy", samples))

    def solve(self, problem: Problem) -> list[Sample]:
        """The turns that answer a question which has no grader."""
        config = self.config
        (reply,) = self.policy.sample([problem.messages], "actor", config.max_new_tokens, config.evaluation_temperature)
        return [Sample("attempt", reply)]

    def attempt(self, problems: Sequence[Problem], temperature: float) -> list[Sample]:
        """The actor's graded reply to each problem as it is posed."""
        return self.answer("attempt", problems, [problem.messages for problem in problems], "actor", temperature)

    def answer(
        self,
        role: str,
        problems: Sequence[Problem],
        conversations: Sequence[Messages],
        adapter: str | None,
        temperature: float,
    ) -> list[Sample]:
        """A reply to each conversation, graded as an answer to its problem."""
        replies = self.policy.sample(conversations, adapter, self.config.max_new_tokens, temperature)
        return [Sample(role, *pair) for pair in zip(replies, self.assessor.grade(problems, replies), strict=True)]

    def accuracy(self, name: str, samples: Sequence[Sample]) -> Metrics:
        """The metric, unless no reward function stands for accuracy."""
        return {name: accuracies(samples)} if self.assessor.has_accuracy else {}

    def diagnose(self, problems: Sequence[Problem], answers: Sequence[Sample], *, training: bool) -> list[str]:
        """The notes on each answer. Several share --max-diagnostic-tokens, so that a long one crowds out no other."""
        notes = self.assessor.diagnose(problems, answers, training=training, verdicts=self.reads_verdicts)
        return ["\n".join(self._sharing(texts) if len(texts) > 1 else texts) for texts in notes]

    def _sharing(self, notes: list[str]) -> list[str]:
        room, kept = self.config.max_diagnostic_tokens - (len(notes) - 1), {}
        for done, note in enumerate(sorted(notes, key=self.policy.length)):
            kept[note] = self.policy.shorten(note, max(room // (len(notes) - done), 1))
            room -= self.policy.length(kept[note])
        return [kept[note] for note in notes]

    def state(self) -> Any:
        """JSON for the checkpoint: whatever the method carries from step to step. It is the same on every rank."""
        return None

    def restore(self, state: Any) -> None:
        """Take back what `state` returned."""


def cross_entropy(beta: float) -> Objective:
    """For examples with a reward of 1 and no sampler log-probs: the ratio is 1, and cispo's term is −log-prob."""
    return Objective(epsilon_high=1.0, beta=beta, kind="cispo")


def accuracies(samples: Sequence[Sample]) -> list[float | None]:
    """None for a reply that was not graded, which is no wrong one."""
    return [None if s.grade is None or s.grade.correct is None else float(s.grade.correct) for s in samples]
