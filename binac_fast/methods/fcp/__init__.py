"""FCP: the likelihood of every response, good or bad, given the feedback that it got. Then ask for good feedback."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import model_validator

from binac_fast.rewards.grading import Assessor
from binac_fast.config import Config, Count, Length, Size, setting
from binac_fast.tasks import draw, fingerprint
from binac_fast.errors import UserError
from binac_fast.types import Example, Policy, Reply, Rollout, Sample, Update
from binac_fast.methods._base import Method, cross_entropy
from binac_fast.methods.fcp.feedback import ABOUT_LENGTH, STYLES, judged, worded
from binac_fast.methods.fcp.triples import read_triples
from binac_fast.methods._groups import groups, is_right, mean_rewards, repeat, reward_metrics
from binac_fast.methods._templates import filled_length
from binac_fast.problem import Messages, Problem
from binac_fast.tasks import wordings
from binac_fast.engine.ranks import World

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


class Fcp(Method[FcpConfig]):
    Config = FcpConfig
    reads_verdicts = True

    def __init__(self, config: FcpConfig, policy: Policy, assessor: Assessor, world: World) -> None:
        super().__init__(config, policy, assessor, world)
        self.style = STYLES[config.feedback_style]
        self.pool: list[str] = []  # the offline stage's positive feedback, the same on every rank
        self.triples: list[Problem] = []
        self.skipped = 0
        if config.triples_file and assessor.task.train:  # evaluation needs no file
            self.triples, self.skipped = self._read(config.triples_file)
        self._fingerprint = fingerprint(self.triples)

    def collect(self, problems: Sequence[Problem], step: int) -> Rollout:
        rng = np.random.default_rng([self.config.seed, step, self.world.rank])
        offline = step <= self.config.offline_steps
        rollout, replies = self._recall(step) if offline and self.triples else self._explore(problems, offline, rng)
        rollout.metrics |= {"offline": [float(offline)], "condition_pool": [len(self._conditions)]}
        rollout.updates = self._updates(replies)
        return rollout

    def evaluate(self, problems: Sequence[Problem]) -> Rollout:
        config, result = self.config, Rollout()
        negative = self.style.wrong[0] if config.negative_condition is None else config.negative_condition
        for prefix, condition in {"": self._condition, **({"negative_": negative} if negative else {})}.items():
            conversations = [conditioned(problem, condition) for problem in problems]
            samples = self.answer(f"{prefix}attempt", problems, conversations, "actor", config.evaluation_temperature)
            result.samples += samples
            result.metrics |= self.accuracy(f"{prefix}accuracy", samples) | ({} if prefix else mean_rewards(samples))
        return result

    def solve(self, problem: Problem) -> list[Sample]:
        return super().solve(Problem(conditioned(problem, self._condition)))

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

    def _read(self, source: str) -> tuple[list[Problem], int]:
        config, length = self.config, self.policy.length
        held_out = self.assessor.task.held_out | wordings(self.assessor.task.test)

        def usable(triple: Problem) -> bool:
            return (
                held_out.isdisjoint(wordings([triple]))
                and length(triple.columns["response"]) < config.max_new_tokens  # the turn's end is one more
                and length(triple.messages) <= config.max_prompt_tokens
            )

        return read_triples(source, usable)

    def _recall(self, step: int) -> tuple[Rollout, list[Reply]]:
        """As many of the file's triples as a step has responses."""
        config, count = self.config, self.config.problems * self.config.group_size
        triples = self.world.share(draw(self.triples, config.seed, (step - 1) * count, count))
        texts = [self._shortened(triple.columns["feedback"]) for triple in triples]
        pairs = list(zip(triples, texts, strict=True))
        replies = [self.policy.write(conditioned(t, text), t.columns["response"], "actor") for t, text in pairs]
        self._remember(text for triple, text in pairs if triple.columns["positive"])
        samples = [Sample("triple", reply) for reply in replies]
        return Rollout(samples, {"reward": [], "skipped_triples": [self.skipped]}), replies

    def _explore(
        self, problems: Sequence[Problem], offline: bool, rng: np.random.Generator
    ) -> tuple[Rollout, list[Reply]]:
        """Sample from the base model, or from the actor under a positive condition, then put feedback in its place."""
        config, size = self.config, self.config.group_size
        each = repeat(problems, size)
        wishes = ["" if offline else self._conditions[int(rng.integers(len(self._conditions)))] for _ in problems]
        conversations = repeat(map(conditioned, problems, wishes), size)
        attempts = self.answer("attempt", each, conversations, None if offline else "actor", config.temperature)
        rollout = Rollout(list(attempts), reward_metrics(attempts, size))
        variants = rng.integers(2**31, size=len(problems)).repeat(size)  # one wording a problem, so contexts are shared
        if offline and config.offline_pairs:
            kept = _pairs(attempts, size)
            each, attempts, variants = [each[n] for n in kept], [attempts[n] for n in kept], variants[kept]
        if config.feedback_source == "judge":
            texts = judged(self.assessor, self.style, each, attempts)
        else:
            texts = worded(self, self.style, each, attempts, variants)

        replies, praise = [], []
        for problem, attempt, full in zip(each, attempts, texts, strict=True):
            if full is not None:
                text = self._shortened(full)
                replies.append(self.policy.move(attempt.reply, conditioned(problem, text)))
                said = replace(self.policy.write(problem.messages, text, "actor"), adapter=None)
                rollout.samples.append(Sample("feedback", said, parent=attempt))
                praise += [text] if is_right(attempt) else []
        if offline:
            self._remember(praise)
        return rollout, replies

    def _shortened(self, feedback: str) -> str:
        return self.policy.shorten(feedback, self.config.max_diagnostic_tokens)

    def _remember(self, praise: Iterable[str]) -> None:
        """Every rank calls this."""
        found = [text for texts in self.world.gather(list(filter(self.config.admits, praise))) for text in texts]
        self.pool = list(dict.fromkeys([*self.pool, *found]))[:POOL_SIZE]

    def _updates(self, replies: list[Reply]) -> list[Update]:
        config, parts = self.config, self.config.minibatches
        objective = cross_entropy(config.beta)
        updates = []
        for part in range(parts):
            batch = replies[len(replies) * part // parts : len(replies) * (part + 1) // parts]
            normaliser = len(batch) if config.loss_average == "sequence" else sum(len(reply.ids) for reply in batch)
            updates.append(Update("actor", [Example(reply, 1.0) for reply in batch], normaliser, objective))
        return updates


def _pairs(attempts: Sequence[Sample], size: int) -> list[int]:
    """The places of a right and a wrong response in each group that has both. Only the feedback tells them apart."""
    kept: list[int] = []
    for group in groups(list(enumerate(attempts)), size):
        by_verdict = {is_right(sample): n for n, sample in group if is_right(sample) is not None}
        kept += by_verdict.values() if len(by_verdict) == 2 else ()
    return kept


def conditioned(problem: Problem, feedback: str) -> Messages:
    """The conversation with the feedback at the start of its last user turn. An empty one changes nothing."""
    if not feedback:
        return problem.messages
    *history, last = problem.messages
    return [*history, {**last, "content": TURN.format(feedback=feedback, question=last["content"])}]


METHOD = Fcp
