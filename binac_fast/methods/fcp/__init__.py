"""FCP: the likelihood of every response, good or bad, given the feedback that it got. Then ask for good feedback."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import model_validator

from binac_fast.config import Config, Count, Length, Size, setting
from binac_fast.errors import UserError
from binac_fast.methods._base import Method, accuracy, cross_entropy
from binac_fast.methods._groups import (
    is_right,
    mean_rewards,
    reward_metrics,
)
from binac_fast.methods._templates import filled_length
from binac_fast.methods.fcp.feedback import ABOUT_LENGTH, STYLES, judged, worded
from binac_fast.methods.fcp.triples import read_triples
from binac_fast.model.chat import ChatFormat
from binac_fast.problem import Messages, Problem
from binac_fast.rollout import RolloutContext
from binac_fast.tasks import Task, draw, fingerprint, wordings
from binac_fast.types import Completion, Example, Metrics, Tree, Update

TURN = "<EF>{feedback}</EF>{question}"
POOL_SIZE = 1024


class FcpConfig(Config):
    group_size: Count = setting(4, "attempts a problem")
    offline_steps: Size = setting(20, "the first steps, which learn from --triples-file or from the base model")
    offline_pairs: bool = setting(False, "of a problem's collected responses, keep one right and one wrong, or none")
    triples_file: str | None = setting(None, "rows of prompt, response, feedback and, optionally, positive", path=True)
    feedback_source: Literal["task", "judge"] = setting("task", "task: worded from the verdict and the diagnostics")
    feedback_style: Literal["reviewer", "user"] = setting("reviewer", "a professional reviewer's, or a casual user's")
    condition_pool: list[str] = setting([], "to sample under; the offline stage's positive feedback unless given")
    length_filter: bool = setting(True, "keep conditions that speak of length out of the pool")
    minibatches: Count = setting(2, "optimiser steps that a step's responses are divided among")
    loss_average: Literal["sequence", "token"] = setting("sequence", "what the summed loss is averaged over")
    condition: str | None = setting(None, "to evaluate and solve under; the style's praise unless given, '' for none")
    negative_condition: str | None = setting(None, "for negative_accuracy; the style's blame unless given, '' to skip")

    @model_validator(mode="after")
    def _usable(self) -> "FcpConfig":
        if self.triples_file and not self.offline_steps:
            raise ValueError("--triples-file needs --offline-steps above 0")
        if self.offline_pairs and (self.triples_file or self.group_size < 2):
            raise ValueError(
                "--offline-pairs chooses among samples: it needs --group-size 2 or more and no --triples-file"
            )
        if not all(map(str.strip, self.condition_pool)):
            raise ValueError("--condition-pool holds an empty condition")
        if refused := [text for text in self.condition_pool if not self.admits(text)]:
            raise ValueError(
                f"--condition-pool {refused[0]!r:.60} speaks of length, which shrinks the responses until training "
                "fails; reword it, or give --no-length-filter"
            )
        return self

    def admits(self, condition: str) -> bool:
        return not (self.length_filter and ABOUT_LENGTH.search(condition))

    def longest(self, prompt_tokens: int, length: Length) -> int:
        question = max(prompt_tokens, self.max_prompt_tokens) if self.triples_file else prompt_tokens
        style = STYLES[self.feedback_style]
        given = [self.condition or style.right[0], self.negative_condition or style.wrong[0], *self.condition_pool]
        feedback = max(self.max_diagnostic_tokens, *map(length, [*given, *style.right]))
        return filled_length(TURN, length, feedback=feedback, question=question) + self.max_new_tokens


@dataclass
class Explored(Tree):
    praise: list[str] = field(default_factory=list)  # the feedback on its right responses


class Fcp(Method[FcpConfig]):
    Config = FcpConfig
    reads_verdicts = True

    def __init__(self, config: FcpConfig, task: Task, chat: ChatFormat) -> None:
        super().__init__(config, task, chat)
        self.style = STYLES[config.feedback_style]
        self.pool: list[str] = []  # the offline stage's positive feedback, the same on every rank
        self.triples: list[Problem] = []
        self.skipped = 0
        if config.triples_file and task.train:  # evaluation needs no file
            self.triples, self.skipped = self._read(config.triples_file, task, chat)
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
        updates = []
        for part in range(parts):
            batch = examples[len(examples) * part // parts : len(examples) * (part + 1) // parts]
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
        if state["triples"] != self._fingerprint:
            raise UserError("cannot resume: --triples-file no longer holds the rows that the run started with")
        self.pool = state["pool"]

    @property
    def _condition(self) -> str:
        return self.style.right[0] if self.config.condition is None else self.config.condition

    @property
    def _conditions(self) -> Sequence[str]:
        return self.config.condition_pool or self.pool or self.style.right

    def _offline(self, ctx: RolloutContext) -> bool:
        return ctx.step <= self.config.offline_steps

    def _read(self, source: str, task: Task, chat: ChatFormat) -> tuple[list[Problem], int]:
        config, length = self.config, chat.length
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
        return [Example(turn, 1.0) for turn in ctx.turns], [
            text for triple, text in pairs if triple.columns["positive"]
        ]

    async def _explore(self, problem: Problem, ctx: RolloutContext) -> Tree:
        """Sample from the base model, or from the actor under a positive condition, then put feedback in its place."""
        config, offline, rng = self.config, self._offline(ctx), ctx.rng()
        wish = "" if offline else self._conditions[int(rng.integers(len(self._conditions)))]
        attempts = await ctx.generate(
            conditioned(problem, wish), None if offline else "actor", self.params(ctx), config.group_size
        )
        await ctx.grade(problem, attempts)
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


METHOD = Fcp
