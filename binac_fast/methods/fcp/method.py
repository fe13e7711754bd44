"""FCP: learn every response, good or bad, conditioned on its feedback. Then sample conditioned on good feedback."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from binac_fast.config import Length
from binac_fast.data.order import draw, fingerprint
from binac_fast.data.split import wordings
from binac_fast.errors import UserError
from binac_fast.methods.base import Method, accuracy, cross_entropy
from binac_fast.methods.fcp.config import STYLES, TURN, FcpConfig
from binac_fast.methods.fcp.feedback import judged, worded
from binac_fast.methods.fcp.triples import read_triples
from binac_fast.methods.groups import is_right, mean_rewards, reward_metrics
from binac_fast.problem import Messages, Problem
from binac_fast.rollout import RolloutContext
from binac_fast.tasks import Task
from binac_fast.types import Completion, Example, Metrics, Tree, Update

POOL_SIZE = 1024


@dataclass
class Explored(Tree):
    praise: list[str] = field(default_factory=list)  # the feedback on its right responses


class Fcp(Method[FcpConfig]):
    Config = FcpConfig
    reads_verdicts = True

    def __init__(self, config: FcpConfig, task: Task, length: Length) -> None:
        super().__init__(config, task, length)
        self.style = STYLES[config.feedback_style]
        self.pool: list[str] = []  # the offline stage's positive feedback, the same on every rank
        self.triples: list[Problem] = []
        self.skipped = 0
        if config.triples_file and task.train:  # evaluation needs no file
            self.triples, self.skipped = self._read(config.triples_file, task, length)
        self._fingerprint = fingerprint(self.triples)

    async def rollout(self, problem: Problem, ctx: RolloutContext) -> Tree:
        if ctx.training:
            return Tree(problem) if self._offline(ctx) and self.triples else await self._explore(problem, ctx)
        config, conditions = self.config, {"attempt": self._condition}
        negative = self.style.wrong[0] if config.negative_condition is None else config.negative_condition
        if negative and ctx.mode == "eval":
            conditions["negative_attempt"] = negative

        async def answer(role: str) -> list[Completion]:
            answers = await ctx.generate(conditioned(problem, conditions[role]), "actor", self.params(ctx), role=role)
            await ctx.grade(problem, answers)
            return answers

        return Tree(problem, [answer for (answer,) in await asyncio.gather(*map(answer, conditions))])

    async def updates(self, trees: Sequence[Tree], ctx: RolloutContext) -> list[Update]:
        config, parts, offline = self.config, self.config.minibatches, self._offline(ctx)
        examples = [example for tree in trees for example in tree.examples]
        praise = [text for tree in trees if isinstance(tree, Explored) for text in tree.praise]
        if offline and self.triples:
            examples, praise = self._recall(ctx)
        if offline:
            self.pool = list(dict.fromkeys([*self.pool, *ctx.gather(list(filter(config.admits, praise)))]))[:POOL_SIZE]
        ctx.metrics |= {"offline": [float(offline)], "condition_pool": [len(self._conditions)]}
        updates, examples = [], ctx.gather(examples)  # so that the minibatches are the same on any number of ranks
        for part in range(parts):
            batch = ctx.share(examples[len(examples) * part // parts : len(examples) * (part + 1) // parts])
            normaliser = len(batch) if config.loss_average == "sequence" else sum(len(e.completion.ids) for e in batch)
            updates.append(Update("actor", batch, normaliser, cross_entropy(config.beta)))
        return updates

    async def evaluation(self, trees: Sequence[Tree], ctx: RolloutContext) -> Metrics:
        answers, negative = [tree.turns[0] for tree in trees], [turn for tree in trees for turn in tree.turns[1:]]
        metrics = accuracy("accuracy", answers, ctx) | mean_rewards(answers)
        return metrics | (accuracy("negative_accuracy", negative, ctx) if negative else {})

    def follows(self, step: int) -> int:
        """Online steps draw from the pool that the offline ones fill."""
        return self.config.offline_steps if step > self.config.offline_steps else 0

    def state(self) -> Any:
        return {"pool": self.pool, "triples": self._fingerprint}

    def restore(self, state: Any) -> None:
        if self.triples and state["triples"] != self._fingerprint and not self.config.accept_changed_data:
            raise UserError(
                "cannot resume: --triples-file no longer holds the rows that the run started with; "
                "to go on with these, give --accept-changed-data"
            )
        self.pool = state["pool"]

    @property
    def _condition(self) -> str:
        return self.style.right[0] if self.config.condition is None else self.config.condition

    @property
    def _conditions(self) -> Sequence[str]:
        return self.config.condition_pool or self.pool or self.style.right

    def _offline(self, ctx: RolloutContext) -> bool:
        return ctx.step <= self.config.offline_steps

    def _read(self, source: str, task: Task, length: Length) -> tuple[list[Problem], int]:
        config = self.config
        held_out = task.held_out | wordings(task.test)

        def usable(triple: Problem) -> bool:
            return (
                held_out.isdisjoint(wordings([triple]))
                and length(triple.columns["response"]) < config.max_new_tokens  # the turn's end is one more
                and length(triple.messages) <= config.max_prompt_tokens
            )

        return read_triples(source, usable)

    def _recall(self, ctx: RolloutContext) -> tuple[list[Example], list[str]]:
        """As many of the file's triples as a step has responses, and the praise among them."""
        config, count = self.config, self.config.problems * self.config.group_size
        triples = ctx.share(draw(self.triples, config.seed, (ctx.step - 1) * count, count))
        pairs = [(triple, ctx.shorten(triple.columns["feedback"], config.max_diagnostic_tokens)) for triple in triples]
        ctx.turns += [ctx.write(conditioned(t, text), t.columns["response"], "actor", "triple") for t, text in pairs]
        ctx.metrics["skipped_triples"] = [self.skipped]
        praise = [text for triple, text in pairs if triple.columns["positive"]]
        return [Example(turn, 1.0) for turn in ctx.turns], praise

    async def _explore(self, problem: Problem, ctx: RolloutContext) -> Tree:
        """Sample from the base model, or from the actor under praise, and condition each response on its feedback."""
        config, offline, rng = self.config, self._offline(ctx), ctx.rng()
        wish = "" if offline else self._conditions[int(rng.integers(len(self._conditions)))]
        attempts = await ctx.generate(
            conditioned(problem, wish), None if offline else "actor", self.params(ctx), config.group_size
        )
        await ctx.grade(problem, attempts, urgent=config.feedback_source == "judge" or config.judge_critiques)
        tree = Explored(problem, list(attempts), reward_metrics(attempts, len(attempts)))
        if offline and config.offline_pairs:
            attempts = _pair(attempts)
        if config.feedback_source == "judge":
            texts = await judged(self.style, problem, attempts, ctx)
        else:  # one wording a problem, so that contexts are shared
            texts = await worded(self, self.style, problem, attempts, int(rng.integers(2**31)), ctx)
        for attempt, full in zip(attempts, texts, strict=True):
            if full is not None:
                text = ctx.shorten(full, config.max_diagnostic_tokens)
                tree.examples.append(Example(ctx.move(attempt, conditioned(problem, text)), 1.0))
                tree.turns.append(replace(ctx.write(problem.messages, text, None, "feedback"), parent=attempt))
                tree.praise += [text] if is_right(attempt) else []
        return tree


def _pair(attempts: Sequence[Completion]) -> list[Completion]:
    """A right and a wrong response, if there are both. Only the feedback tells them apart."""
    by_verdict = {is_right(attempt): attempt for attempt in attempts if is_right(attempt) is not None}
    return list(by_verdict.values()) if len(by_verdict) == 2 else []


def conditioned(problem: Problem, feedback: str) -> Messages:
    """The conversation with the feedback at the start of its last user turn. An empty one changes nothing."""
    if not feedback:
        return problem.messages
    *history, last = problem.messages
    return [*history, {**last, "content": TURN.format(feedback=feedback, question=last["content"])}]
