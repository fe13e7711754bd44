"""Bi-NAC: the actor attempts, the critic writes feedback, the actor revises, and both learn from the revision."""

import asyncio
import math
from collections.abc import Sequence
from itertools import chain

from binac_fast.methods._base import Method, accuracy
from binac_fast.methods._configs.binac import BinacConfig
from binac_fast.methods._configs.lengths import RETOKENISING
from binac_fast.methods._groups import (
    Scores,
    accuracies,
    groups,
    known,
    leave_one_out,
    mean,
    mean_rewards,
    repeat,
    reward_metrics,
    rewards,
)
from binac_fast.methods._templates import as_turn, fill, follow, quoted
from binac_fast.problem import Messages, Problem
from binac_fast.rollout import RolloutContext
from binac_fast.types import Completion, Example, Metrics, SamplingParams, Tree, Update
from binac_kernels.head import Objective

NO_FEEDBACK = "Try again."


class Binac(Method[BinacConfig]):
    Config = BinacConfig

    @property
    def _critic(self) -> str:
        return "actor" if self.config.critic == "shared" else "critic"

    async def rollout(self, problem: Problem, ctx: RolloutContext) -> Tree:
        """Every answer is revised, right or wrong: in a tree in training, and otherwise in a chain of rounds."""
        answers = await self.attempt(problem, ctx)
        tree, grading = Tree(problem, list(answers)), []  # the critic waits for a grade only if it may read its words
        for _ in range(1 if ctx.training else self.config.eval_rounds):
            grading.append(asyncio.create_task(ctx.grade(problem, answers, urgent=ctx.rewards_give_feedback)))
            if ctx.rewards_give_feedback:
                await grading[-1]
            notes = await self.diagnose(problem, answers, ctx)
            branches = await asyncio.gather(
                *(self._branch(problem, *pair, ctx) for pair in zip(answers, notes, strict=True))
            )
            feedbacks, answers = (list(chain(*turns)) for turns in zip(*branches, strict=True))
            tree.turns += feedbacks + answers
        await asyncio.gather(*grading, ctx.grade(problem, answers))
        if ctx.training:
            await self._score(tree, ctx)
        return tree

    async def updates(self, trees: Sequence[Tree], ctx: RolloutContext) -> list[Update]:
        config, examples = self.config, [example for tree in trees for example in tree.examples]
        trained: dict[str, list[Example]] = {}
        if config.actor == "learned":
            trained["actor"] = [e for e in examples if e.completion.role != "feedback" and not self._masked(e)]
        if config.critic != "frozen" and ctx.step % config.critic_every == 0:
            trained.setdefault(self._critic, []).extend(e for e in examples if e.completion.role == "feedback")
        objective = Objective(config.utility_weight, config.epsilon, config.upper_epsilon, config.beta)
        return [Update(name, chosen, len(trees) * config.max_new_tokens, objective) for name, chosen in trained.items()]

    async def evaluation(self, trees: Sequence[Tree], ctx: RolloutContext) -> Metrics:
        rounds = self.config.eval_rounds
        attempts, *revised = ([tree.turns[2 * number] for tree in trees] for number in range(rounds + 1))
        metrics = accuracy("attempt_accuracy", attempts, ctx)
        for number, answers in enumerate(revised if rounds > 1 else (), 1):
            metrics |= accuracy(f"round_{number}_accuracy", answers, ctx)
        if self.config.eval_controls and trees:
            for name, texts in _controls(trees).items():
                controls = await asyncio.gather(
                    *(self._control(name, *pair, ctx) for pair in zip(trees, texts, strict=True))
                )
                metrics |= accuracy(f"{name}_accuracy", controls, ctx)
        metrics |= accuracy("accuracy", revised[-1], ctx) | mean_rewards(revised[-1])
        metrics["attempt_reward"] = known(rewards(attempts))
        pairs = zip(accuracies(attempts), accuracies(revised[-1]), strict=True)
        if changes := [after - before for before, after in pairs if before is not None and after is not None]:
            metrics["fixed"] = [float(change > 0) for change in changes]
            metrics["broken"] = [float(change < 0) for change in changes]
        return metrics

    def _masked(self, example: Example) -> bool:
        """As in TRL, its reward still counts in the other replies' scores and baselines."""
        return self.config.mask_truncated_completions and example.completion.cut_off

    async def _branch(
        self, problem: Problem, answer: Completion, note: str, ctx: RolloutContext
    ) -> tuple[list[Completion], list[Completion]]:
        """The feedbacks on one answer, and the revisions by each."""
        config = self.config
        j, k = (config.feedbacks, config.revisions) if ctx.training else (1, 1)
        params = SamplingParams(
            config.max_feedback_tokens, config.critic_temperature if ctx.training else config.evaluation_temperature
        )
        diagnostics = ctx.shorten(note, config.max_diagnostic_tokens)
        request = self._follow_up(problem, answer, config.critique_template, ctx, diagnostics=diagnostics)
        feedbacks = await ctx.generate(request, self._critic, params, j, role="feedback", parent=answer)

        async def revise(feedback: Completion) -> list[Completion]:
            request = self._revision_request(problem, answer, quoted(feedback), ctx)
            return await ctx.generate(request, "actor", self.params(ctx), k, role="revision", parent=feedback)

        return feedbacks, list(chain(*await asyncio.gather(*map(revise, feedbacks))))

    async def _control(self, name: str, tree: Tree, text: str, ctx: RolloutContext) -> Completion:
        """A revision of the attempt by this text, in the feedback's place."""
        request = self._revision_request(tree.problem, tree.turns[0], text, ctx)
        revisions = await ctx.generate(
            request, "actor", self.params(ctx), role=f"{name}_revision", parent=tree.turns[0]
        )
        await ctx.grade(tree.problem, revisions)
        tree.turns += revisions
        return revisions[0]

    def _revision_request(self, problem: Problem, answer: Completion, feedback: str, ctx: RolloutContext) -> Messages:
        feedback = ctx.shorten(feedback, self.config.max_feedback_tokens + RETOKENISING)
        return self._follow_up(problem, answer, self.config.revision_template, ctx, feedback=feedback)

    def _follow_up(
        self, problem: Problem, answer: Completion, template: str, ctx: RolloutContext, **values: str
    ) -> Messages:
        """The problem and the answer come first in both roles' conversations, so their KV is shared."""
        limit = self.config.max_new_tokens + RETOKENISING
        attempt = ctx.shorten(quoted(answer), limit) if "{attempt}" in template else ""
        request = fill(template, problem=problem.messages[-1]["content"], attempt=attempt, **values)
        return follow(problem.messages, as_turn(answer, ctx, limit), request)

    async def _score(self, tree: Tree, ctx: RolloutContext) -> None:
        """Give the tree its examples and metrics."""
        i, j, k = self.config.group_size, self.config.feedbacks, self.config.revisions
        attempts, feedbacks, revisions = tree.turns[:i], tree.turns[i : i + i * j], tree.turns[i + i * j :]
        first, final = rewards(attempts), rewards(revisions)
        pairs = zip(repeat(attempts, j * k), revisions, strict=True)
        utilities = await asyncio.gather(*(self._utility(tree.problem, *pair, ctx) for pair in pairs))
        # The utility stays out of the attempt's score, or the actor would be paid for failing first.
        attempt_scores = [_add(own, mean(below)) for own, below in zip(first, groups(final, j * k), strict=True)]
        tree.examples = [
            *self._examples(attempts, attempt_scores, i, 1 / i),
            *self._examples(feedbacks, [self._critic_score(below) for below in groups(final, k)], j, 1 / (i * j)),
            *self._examples(revisions, final, j * k, 1 / (i * j * k), list(utilities)),
        ]
        tree.metrics = reward_metrics(revisions, j * k) | {"attempt_reward": known(first), "utility": utilities}

    async def _utility(self, problem: Problem, attempt: Completion, revision: Completion, ctx: RolloutContext) -> float:
        """U(f, a): the revision's change in reward, under `influence` as far as the feedback caused it."""
        config = self.config
        if not config.utility_weight or config.actor == "frozen" or attempt.reward is None or revision.reward is None:
            return 0.0
        gain = revision.reward - attempt.reward
        if config.utility == "gain" or not gain:
            return gain
        unadvised = self._follow_up(problem, attempt, config.revision_template, ctx, feedback=NO_FEEDBACK)
        logp = await ctx.logprobs(ctx.move(revision, unadvised), "actor")
        lift = sum(revision.logp or ()) - sum(logp)
        return gain * math.tanh(max(0.0, lift) / math.sqrt(len(logp)))

    def _critic_score(self, revised: Scores) -> float | None:
        """Q + λ·(Q − Q*): the best revision stands in for the actor's best response."""
        q = mean(revised)
        return None if q is None else q + self.config.utility_weight * (q - max(known(revised)))

    def _examples(
        self,
        turns: list[Completion],
        scores: Scores,
        siblings: int,
        weight: float,
        utilities: list[float] | None = None,
    ) -> list[Example]:
        utilities = utilities or [0.0] * len(turns)
        totals = [_add(s, self.config.utility_weight * u) for s, u in zip(scores, utilities, strict=True)]
        return [
            Example(turn, score, baseline, utility, weight)
            for turn, score, baseline, utility in zip(
                turns, scores, leave_one_out(totals, siblings), utilities, strict=True
            )
            if score is not None and baseline is not None
        ]


def _add(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a + b


def _controls(trees: Sequence[Tree]) -> dict[str, list[str]]:
    """Texts in the feedback's place, which tell the critic's words from the worth of a second try."""
    controls = {"no_feedback": [NO_FEEDBACK] * len(trees)}
    copies = sum(tree.problem is trees[0].problem for tree in trees)  # a problem's samples are adjacent
    if copies < len(trees):
        controls["swapped_feedback"] = [quoted(tree.turns[1]) for tree in [*trees[copies:], *trees[:copies]]]
    return controls


METHOD = Binac
