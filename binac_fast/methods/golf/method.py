"""GOLF: refinements are sampled from a group's failures and critiques, and a right one replaces a failure."""

from collections.abc import Sequence
from dataclasses import replace

from binac_fast.config import Length
from binac_fast.config.templates import fill
from binac_fast.errors import UserError
from binac_fast.methods.base import Method
from binac_fast.methods.golf.config import GolfConfig
from binac_fast.methods.groups import is_right, known, mean, reward_metrics, rewards
from binac_fast.methods.turns import quoted
from binac_fast.problem import Messages, Problem
from binac_fast.rollout import RolloutContext
from binac_fast.tasks import Task
from binac_fast.types import Completion, Example, Tree, Update
from binac_kernels.head import Objective

FAILURE = "Wrong answer: {attempt}\nCritique: {critique}"
SEPARATOR = "\n\n"


class Golf(Method[GolfConfig]):
    Config = GolfConfig
    reads_verdicts = True

    def __init__(self, config: GolfConfig, task: Task, length: Length) -> None:
        super().__init__(config, task, length)
        if config.reveal_answer and any(problem.columns.get("answer") is None for problem in task.train):
            raise UserError("--reveal-answer needs an answer column, with a value for every training problem")

    async def rollout(self, problem: Problem, ctx: RolloutContext) -> Tree:
        attempts = await self.attempt(problem, ctx)
        await ctx.grade(problem, attempts, urgent=ctx.training)
        if not ctx.training:
            return Tree(problem, attempts)
        refinements = await self._refine(problem, attempts, ctx)
        mixed = self._inject(attempts, refinements, ctx)
        injected = [
            replace(turn, grade=None) for turn in mixed if turn.role == "injected"
        ]  # its grade is logged as a refinement's
        metrics = reward_metrics(attempts, len(attempts)) | {
            "refinement_reward": known(rewards(refinements)),
            "frac_all_failed": [float(all(map(_failed, attempts)))],
            "frac_injected": [float(len(injected))],
        }
        return Tree(problem, [*attempts, *refinements, *injected], metrics, _examples(mixed) + _examples(refinements))

    async def updates(self, trees: Sequence[Tree], ctx: RolloutContext) -> list[Update]:
        config, examples = self.config, [example for tree in trees for example in tree.examples]
        objective = Objective(0.0, config.epsilon, config.upper_epsilon, config.beta, shaping=config.shaping)
        return [Update("actor", examples, sum(len(example.completion.ids) for example in examples), objective)]

    async def _refine(self, problem: Problem, attempts: list[Completion], ctx: RolloutContext) -> list[Completion]:
        """A group of refinements, if any attempt failed."""
        if not (failures := list({attempt.text: attempt for attempt in attempts if _failed(attempt)}.values())):
            return []
        notes = await self.diagnose(problem, failures, ctx)
        pairs = [
            (failure, self._critique(problem, failure, note, ctx))
            for failure, note in zip(failures, notes, strict=True)
        ]
        request = self._refinement_prompt(problem, pairs, ctx)
        refinements = await ctx.generate(
            request, "actor", self.params(ctx), len(attempts), role="refinement", parent=failures[0]
        )
        await ctx.grade(problem, refinements)
        return refinements

    def _critique(self, problem: Problem, failure: Completion, diagnostics: str, ctx: RolloutContext) -> str:
        parts = [diagnostics]
        if self.config.reveal_answer:
            parts.insert(0, f"The right answer is {problem.columns['answer']}")
        text = "\n".join(filter(None, parts)) or _verdict(failure)
        return ctx.shorten(text, self.config.max_diagnostic_tokens)

    def _refinement_prompt(
        self, problem: Problem, pairs: list[tuple[Completion, str]], ctx: RolloutContext
    ) -> Messages:
        """A prompt with the shortest failures that fit. If none fits, the shortest is cut, its answer first."""
        budget = self.config.failure_budget

        def entry(attempt: str, critique: str) -> str:
            return fill(FAILURE, attempt=attempt.strip(), critique=critique)

        (attempt, critique), *others = sorted(
            ((quoted(turn), critique) for turn, critique in pairs),
            key=lambda pair: ctx.length(entry(*pair)),
        )
        room = max(budget - ctx.length(entry("", critique)) - 1, 0)
        failures = ctx.shorten(entry(ctx.shorten(attempt, room), critique), budget)
        for pair in others:
            if ctx.length(longer := failures + SEPARATOR + entry(*pair)) > budget:
                break
            failures = longer
        *history, question = problem.messages
        turn = fill(self.config.refinement_template, problem=question["content"], failures=failures)
        return [*history, {**question, "content": turn}]

    def _inject(
        self, group: Sequence[Completion], refinements: Sequence[Completion], ctx: RolloutContext
    ) -> list[Completion]:
        """The group, with a right refinement in a failure's place if its mean reward is under the threshold."""
        mixed, centre = list(group), mean(rewards(group))
        if self.config.injection_threshold is None and len(self.config.reward) > 1:
            centre = mean(map(is_right, group))  # a reward for form alone would lift every group over 1 / N
        right = [turn for turn in refinements if is_right(turn)]
        if right and centre is not None and centre < self.config.threshold:
            rng = ctx.rng()
            place = rng.choice([index for index, turn in enumerate(group) if _failed(turn)])
            chosen = right[rng.integers(len(right))]
            # The loss takes u = exp(logp − old), so old log-probs of 0 make u the token's probability.
            old = chosen.logp if self.config.injected_ratio == "importance" else [0.0] * len(chosen.ids)
            mixed[place] = replace(ctx.move(chosen, group[place].messages), logp=old, role="injected", parent=chosen)
        return mixed


def _examples(group: Sequence[Completion]) -> list[Example]:
    centre = mean(rewards(group)) or 0.0
    return [
        Example(turn, turn.reward, centre, shaped=turn.role == "injected") for turn in group if turn.reward is not None
    ]


def _failed(turn: Completion) -> bool:
    return is_right(turn) is False


def _verdict(failure: Completion) -> str:
    """The critique of a failure that has no diagnostics."""
    if failure.grade and failure.grade.parsed:
        return "It is incorrect."
    return "It was cut off before any final answer." if failure.cut_off else "It gives no clear final answer."
