"""What the trainer asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

from binac_fast.config import Config, Length
from binac_fast.methods.groups import accuracies, mean_rewards
from binac_fast.problem import Messages, Problem
from binac_fast.rollout import RolloutContext
from binac_fast.tasks import Task
from binac_fast.types import Completion, Metrics, SamplingParams, Tree, Update
from binac_kernels.head import Objective

C = TypeVar("C", bound=Config)


class Method(ABC, Generic[C]):
    """It describes one problem's conversation, and how a step's conversations become updates."""

    Config: ClassVar[type[Config]] = Config
    multi_turn: ClassVar[bool] = False  # whether it can play a problem that has an environment
    reads_verdicts: ClassVar[bool] = False  # whether training must know, and may say, which replies are right
    public_state: ClassVar[bool | None] = None  # whether an export holds `state()`; a method that has one must say

    def __init__(self, config: C, task: Task, length: Length) -> None:
        """`length` counts the tokens of a text, or of messages in the chat template."""
        self.config = config

    @abstractmethod
    async def rollout(self, problem: Problem, ctx: RolloutContext) -> Tree:
        """The turns on one problem, in training, evaluation and solve. Many run at once, and none changes `self`."""

    @abstractmethod
    async def updates(self, trees: Sequence[Tree], ctx: RolloutContext) -> list[Update]:
        """The step's optimiser steps, in order. A rank has its own trees, maybe none; all name the same adapters."""

    async def evaluation(self, trees: Sequence[Tree], ctx: RolloutContext) -> Metrics:
        """Those named `accuracy` or `*_accuracy` hold a 0, a 1 or None for each tree. The answer is its last turn."""
        answers = [tree.turns[-1] for tree in trees]
        return mean_rewards(answers) | accuracy("accuracy", answers, ctx)

    def further_problems(self, trees: Sequence[Tree], ctx: RolloutContext) -> int:
        """How many more the step draws before `updates`. It is asked until it says 0, and all ranks must agree."""
        return 0

    def follows(self, step: int) -> int:
        """The last step whose `updates` must have run before this step's rollouts start, whatever the staleness."""
        return 0

    def state(self) -> Any:
        """JSON for the checkpoint: whatever the method carries from step to step. It is the same on every rank."""
        return None

    def restore(self, state: Any) -> None:
        """Take back what `state` returned, to resume, evaluate or solve."""

    def params(self, ctx: RolloutContext) -> SamplingParams:
        """For the actor's answers."""
        config = self.config
        temperature = config.temperature if ctx.training else config.evaluation_temperature
        return SamplingParams(config.max_new_tokens, temperature, top_k=config.top_k, top_p=config.top_p)

    def group_size(self, ctx: RolloutContext) -> int:
        return self.config.group_size if ctx.training else 1

    async def attempt(
        self, problem: Problem, ctx: RolloutContext, messages: Messages | None = None
    ) -> list[Completion]:
        """The actor's replies, not yet graded: a group in training, and otherwise one."""
        return await ctx.generate(messages or problem.messages, "actor", self.params(ctx), self.group_size(ctx))

    async def diagnose(self, problem: Problem, answers: Sequence[Completion], ctx: RolloutContext) -> list[str]:
        """The notes on each answer. Several share --max-diagnostic-tokens, so that a long one crowds out no other."""
        notes = await ctx.diagnose(problem, answers, self.reads_verdicts)
        for answer, texts in zip(answers, notes, strict=True):
            answer.diagnostics = "\n".join(self._sharing(texts, ctx) if len(texts) > 1 else texts)
        return [answer.diagnostics for answer in answers]

    def _sharing(self, notes: list[str], ctx: RolloutContext) -> list[str]:
        room, kept = self.config.max_diagnostic_tokens - (len(notes) - 1), {}
        for done, note in enumerate(sorted(notes, key=ctx.length)):
            kept[note] = ctx.shorten(note, max(room // (len(notes) - done), 1))
            room -= ctx.length(kept[note])
        return [kept[note] for note in notes]


def accuracy(name: str, answers: Sequence[Completion], ctx: RolloutContext) -> Metrics:
    """The metric, unless no reward function stands for accuracy."""
    return {name: accuracies(answers)} if ctx.has_accuracy else {}


def cross_entropy(beta: float) -> Objective:
    """For examples with a reward of 1 and no sampler log-probs: the ratio is 1, and cispo's term is −log-prob."""
    return Objective(epsilon_high=1.0, beta=beta, kind="cispo")
