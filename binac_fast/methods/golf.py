"""GOLF: a group's failures and their critiques prompt refinements, and a right one joins a group that found none."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, model_validator

from binac_fast.rewards.grading import Assessor
from binac_fast.config import Config, Count, Length, Positive, setting
from binac_fast.errors import UserError
from binac_fast.types import Example, Policy, Reply, Rollout, Sample, Update
from binac_fast.methods._base import Method
from binac_fast.methods._groups import groups, is_right, known, mean, repeat, reward_metrics, rewards
from binac_fast.methods._templates import fill, filled_length, quoted
from binac_fast.problem import Messages, Problem
from binac_fast.engine.ranks import World
from binac_kernels.head import Objective

REFINEMENT = "{problem}\n\n{failures}\n\nWrite a correct answer that stands alone."
FAILURE = "Wrong answer: {attempt}\nCritique: {critique}"
SEPARATOR = "\n\n"


class GolfConfig(Config):
    group_size: Annotated[int, Field(ge=2)] = setting(8, "attempts a problem")
    injection_threshold: float | None = setting(
        None, "tau: a group whose mean reward is lower gets a right refinement; 1 / --group-size unless given"
    )
    shaping: Positive = setting(0.1, "an injected token gains u / (u + shaping)")
    injected_ratio: Literal["probability", "importance"] = setting(
        "probability", "u: the token's probability, or that over its probability under the refinement prompt"
    )
    reveal_answer: bool = setting(False, "state the gold answer in each critique")
    max_failure_tokens: Count | None = setting(
        None, "for a refinement prompt's failures and critiques; room for two of the longest unless given"
    )
    refinement_template: str = setting(REFINEMENT, "the refinement's turn, with {problem} and {failures}")

    @model_validator(mode="after")
    def _complete(self) -> "GolfConfig":
        if "{problem}" not in self.refinement_template or "{failures}" not in self.refinement_template:
            raise ValueError("--refinement-template must hold {problem} and {failures}")
        return self

    @property
    def threshold(self) -> float:
        return 1 / self.group_size if self.injection_threshold is None else self.injection_threshold

    @property
    def failure_budget(self) -> int:
        return self.max_failure_tokens or 2 * (self.max_new_tokens + self.max_diagnostic_tokens)

    def longest(self, prompt_tokens: int, length: Length) -> int:
        turn = filled_length(self.refinement_template, length, problem=prompt_tokens, failures=self.failure_budget)
        return turn + self.max_new_tokens


class Golf(Method[GolfConfig]):
    Config = GolfConfig
    reads_verdicts = True

    def __init__(self, config: GolfConfig, policy: Policy, assessor: Assessor, world: World) -> None:
        super().__init__(config, policy, assessor, world)
        if config.reveal_answer and any(problem.columns.get("answer") is None for problem in assessor.task.train):
            raise UserError("--reveal-answer needs an answer column, with a value for every training problem")

    def collect(self, problems: Sequence[Problem], step: int) -> Rollout:
        config, size = self.config, self.config.group_size
        rng = np.random.default_rng([config.seed, step, self.world.rank])
        attempts = self.attempt(repeat(problems, size), config.temperature)
        first = groups(attempts, size)
        second = self._refine(problems, first)

        examples: list[Example] = []
        injections: list[list[Sample]] = []
        for index, group in enumerate(first):
            mixed = self._inject(group, second.get(index, ()), rng)
            examples += self._examples(mixed) + self._examples(second.get(index, ()))
            injections.append([replace(s, grade=None) for s in mixed if s.role == "injected"])  # logs count it once
        refinements = [sample for group in second.values() for sample in group]
        objective = Objective(0.0, config.epsilon, config.upper_epsilon, config.beta, shaping=config.shaping)
        metrics = reward_metrics(attempts, size) | {
            "refinement_reward": known(rewards(refinements)),
            "frac_all_failed": [float(all(map(_failed, group))) for group in first],
            "frac_injected": [float(len(injected)) for injected in injections],
        }
        return Rollout(
            samples=[*attempts, *refinements, *chain(*injections)],
            metrics=metrics,
            updates=[Update("actor", examples, sum(len(example.reply.ids) for example in examples), objective)],
        )

    def _refine(self, problems: Sequence[Problem], first: list[Sequence[Sample]]) -> dict[int, list[Sample]]:
        """A group of refinements for each problem that has a failure, by the problem's index."""
        distinct = [{sample.reply.text: sample for sample in group if _failed(sample)} for group in first]
        failures = [(index, sample) for index, texts in enumerate(distinct) for sample in texts.values()]
        notes = self.diagnose([problems[i] for i, _ in failures], [s for _, s in failures], training=True)
        entries: dict[int, list[tuple[Sample, str]]] = {}
        for (index, sample), note in zip(failures, notes, strict=True):
            entries.setdefault(index, []).append((sample, self._critique(problems[index], sample, note)))
        conversations = [self._refinement_prompt(problems[index], pairs) for index, pairs in entries.items()]
        size, temperature = self.config.group_size, self.config.temperature
        each = repeat((problems[index] for index in entries), size)
        refinements = self.answer("refinement", each, repeat(conversations, size), "actor", temperature)
        return {
            index: [replace(sample, parent=pairs[0][0]) for sample in group]
            for (index, pairs), group in zip(entries.items(), groups(refinements, size), strict=True)
        }

    def _critique(self, problem: Problem, failure: Sample, diagnostics: str) -> str:
        parts = [diagnostics]
        if self.config.reveal_answer:
            parts.insert(0, f"The right answer is {problem.columns['answer']}")
        text = "\n".join(filter(None, parts)) or _verdict(failure)
        return self.policy.shorten(text, self.config.max_diagnostic_tokens)

    def _refinement_prompt(self, problem: Problem, pairs: list[tuple[Sample, str]]) -> Messages:
        """The shortest failures that fit. If not even one does, its answer is cut before its critique is."""
        policy, budget = self.policy, self.config.failure_budget

        def entry(attempt: str, critique: str) -> str:
            return fill(FAILURE, attempt=attempt.strip(), critique=critique)

        (attempt, critique), *others = sorted(
            ((quoted(sample.reply), critique) for sample, critique in pairs),
            key=lambda pair: policy.length(entry(*pair)),
        )
        room = max(budget - policy.length(entry("", critique)) - 1, 0)
        failures = policy.shorten(entry(policy.shorten(attempt, room), critique), budget)
        for pair in others:
            if policy.length(longer := failures + SEPARATOR + entry(*pair)) > budget:
                break
            failures = longer
        *history, question = problem.messages
        turn = fill(self.config.refinement_template, problem=question["content"], failures=failures)
        return [*history, {**question, "content": turn}]

    def _inject(self, group: Sequence[Sample], refinements: Sequence[Sample], rng: np.random.Generator) -> list[Sample]:
        """The group, with a right refinement in a failure's place if its mean reward is under the threshold."""
        mixed, centre = list(group), mean(rewards(group))
        if self.config.injection_threshold is None and len(self.assessor.grader.names) > 1:
            centre = mean(map(is_right, group))  # a reward for form alone would lift every group over 1 / N
        right = [sample for sample in refinements if is_right(sample)]
        if right and centre is not None and centre < self.config.threshold:
            place = rng.choice([index for index, sample in enumerate(group) if _failed(sample)])
            chosen = right[rng.integers(len(right))]
            reply = self._off_policy(chosen.reply, group[place].reply.messages)
            mixed[place] = Sample("injected", reply, chosen.grade, parent=chosen)
        return mixed

    def _off_policy(self, refinement: Reply, messages: Messages) -> Reply:
        """The loss takes u = exp(logp − reply.logp), so log-probs of 0 make u the token's probability."""
        old = refinement.logp if self.config.injected_ratio == "importance" else [0.0] * len(refinement.ids)
        return replace(self.policy.move(refinement, messages), logp=old)

    def _examples(self, group: Sequence[Sample]) -> list[Example]:
        scores = rewards(group)
        centre = mean(scores) or 0.0
        return [
            Example(sample.reply, score, centre, shaped=sample.role == "injected")
            for sample, score in zip(group, scores, strict=True)
            if score is not None
        ]


def _failed(sample: Sample) -> bool:
    return is_right(sample) is False


def _verdict(failure: Sample) -> str:
    """The critique where nothing more is known."""
    if failure.grade and failure.grade.parsed:
        return "It is incorrect."
    return "It was cut off before any final answer." if failure.reply.cut_off else "It gives no clear final answer."


METHOD = Golf
