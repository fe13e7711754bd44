"""Bi-NAC: the actor attempts, the critic writes feedback, the actor revises, and both learn from the revision."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import model_validator

from binac_fast.config import Config, Count, Length, NonNegative, Positive, setting
from binac_fast.types import Example, Rollout, Sample, Update
from binac_fast.methods._base import Method, accuracies
from binac_fast.methods._groups import (
    Scores,
    groups,
    known,
    leave_one_out,
    mean,
    mean_rewards,
    repeat,
    reward_metrics,
    rewards,
)
from binac_fast.methods._templates import RETOKENISING, as_turn, fill, filled_length, quoted, turn_overhead
from binac_fast.problem import Messages, Problem
from binac_kernels.head import Objective

CRITIQUE = (
    "{diagnostics}\n\nReview the answer above. Say briefly what is wrong with it, if anything, and how to fix it."
)
REVISION = "Feedback: {feedback}\n\nAnswer the problem again, in the form that it asks for."
NO_FEEDBACK = "Try again."


class BinacConfig(Config):
    adapter_scope: Literal["reply", "all"] = setting("reply", "an adapter acts on the last reply, or on every token")
    group_size: Count = setting(2, "attempts a problem")
    feedbacks: Count = setting(2, "feedbacks an attempt")
    revisions: Count = setting(2, "revisions a feedback")
    utility: Literal["influence", "gain"] = setting("influence", "how a feedback's use to a revision is measured")
    utility_weight: NonNegative = setting(0.1, "lambda, the weight of the bilevel term")
    actor: Literal["learned", "frozen"] = setting("learned", "whether the actor trains")
    critic: Literal["learned", "frozen", "shared"] = setting("learned", "shared: one adapter in both roles")
    critic_every: Count = setting(1, "actor steps for each critic step")
    critic_lr: Positive | None = setting(None, "--lr unless given")
    critic_temperature: Positive = setting(1.0, "the critic's sampling temperature in training")
    init_critic: str | None = setting(None, "a PEFT LoRA folder that the critic starts from", path=True)
    critique_template: str = setting(CRITIQUE, "the critic's turn, with {diagnostics}, {problem} and {attempt}")
    revision_template: str = setting(REVISION, "the revision's turn, with {feedback}, {problem} and {attempt}")
    eval_rounds: Count = setting(1, "rounds of feedback and revision in evaluation")
    eval_controls: bool = setting(False, "also revise with no feedback, and with another problem's")

    @model_validator(mode="after")
    def _learnable(self) -> "BinacConfig":
        if self.critic != "frozen" and self.feedbacks < 2:
            raise ValueError("a critic learns by comparing feedbacks: give --feedbacks 2 or more, or --critic frozen")
        if self.actor == "frozen" and self.critic != "learned":
            raise ValueError(f"--actor frozen needs --critic learned, not {self.critic}")
        if self.group_size * self.feedbacks * self.revisions < 2:
            raise ValueError("a tree with one attempt, one feedback and one revision has no baseline")
        if self.init_critic and self.critic == "shared":
            raise ValueError("--critic shared has no adapter of its own for --init-critic")
        if "{feedback}" not in self.revision_template:
            raise ValueError("--revision-template must hold {feedback}")
        if "{diagnostics}" in self.revision_template or "{feedback}" in self.critique_template:
            raise ValueError("{diagnostics} belongs in --critique-template only, and {feedback} in --revision-template")
        return self

    def learning_rates(self) -> dict[str, float | None]:
        rates = {"actor": self.lr if self.actor == "learned" else None}
        if self.critic != "shared":
            rates["critic"] = (self.critic_lr or self.lr) if self.critic == "learned" else None
        return rates

    def starting_adapters(self) -> dict[str, str | None]:
        return {"actor": self.init_adapter, "critic": self.init_critic}

    def longest(self, prompt_tokens: int, length: Length) -> int:
        attempt, feedback = self.max_new_tokens + RETOKENISING, self.max_feedback_tokens + RETOKENISING
        sizes = {"problem": prompt_tokens, "attempt": attempt}
        critique = filled_length(self.critique_template, length, diagnostics=self.max_diagnostic_tokens, **sizes)
        revision = filled_length(self.revision_template, length, feedback=feedback, **sizes)
        turn = max(critique + self.max_feedback_tokens, revision + self.max_new_tokens)
        return prompt_tokens + attempt + turn_overhead(length) + turn


class Binac(Method[BinacConfig]):
    Config = BinacConfig

    @property
    def _critic(self) -> str:
        return "actor" if self.config.critic == "shared" else "critic"

    def collect(self, problems: Sequence[Problem], step: int) -> Rollout:
        config = self.config
        i, j, k = config.group_size, config.feedbacks, config.revisions
        each = repeat(problems, i)
        attempts = self.attempt(each, config.temperature)
        feedbacks = self._critique(each, attempts, j, config.critic_temperature, training=True)
        revisions = self._revise(repeat(each, j * k), repeat(feedbacks, k), config.temperature)

        first, final = rewards(attempts), rewards(revisions)
        utilities = self._utilities(repeat(each, j * k), repeat(attempts, j * k), revisions)
        # The utility stays out of the attempt's score, or the actor would be paid for failing first.
        attempt_scores = [_add(own, mean(below)) for own, below in zip(first, groups(final, j * k), strict=True)]
        actor = self._examples(attempts, attempt_scores, i, 1 / i)
        actor += self._examples(revisions, final, j * k, 1 / (i * j * k), utilities)
        critic = self._examples(feedbacks, [self._critic_score(below) for below in groups(final, k)], j, 1 / (i * j))

        trained: dict[str, list[Example]] = {}
        if config.actor == "learned":
            trained["actor"] = actor
        if config.critic != "frozen" and step % config.critic_every == 0:
            trained.setdefault(self._critic, []).extend(critic)
        objective = Objective(config.utility_weight, config.epsilon, config.upper_epsilon, config.beta)
        normaliser = len(problems) * config.max_new_tokens
        return Rollout(
            samples=[*attempts, *feedbacks, *revisions],
            metrics=reward_metrics(revisions, j * k) | {"attempt_reward": known(first), "utility": utilities},
            updates=[Update(adapter, examples, normaliser, objective) for adapter, examples in trained.items()],
        )

    def evaluate(self, problems: Sequence[Problem]) -> Rollout:
        config, temperature = self.config, self.config.evaluation_temperature
        attempts = answers = self.attempt(problems, temperature)
        result = Rollout(list(attempts), self.accuracy("attempt_accuracy", attempts))
        for number in range(1, config.eval_rounds + 1):  # every answer is revised, right or wrong
            feedbacks = self._critique(problems, answers, 1, temperature)
            answers = self._revise(problems, feedbacks, temperature)
            result.samples += feedbacks + answers
            if config.eval_rounds > 1:
                result.metrics |= self.accuracy(f"round_{number}_accuracy", answers)
            if config.eval_controls and number == 1:
                for name, texts in _controls(problems, feedbacks).items():
                    control = self._revise(problems, feedbacks, temperature, texts, role=f"{name}_revision")
                    result.samples += control
                    result.metrics |= self.accuracy(f"{name}_accuracy", control)
        result.metrics |= self.accuracy("accuracy", answers) | mean_rewards(answers)
        result.metrics["attempt_reward"] = known(rewards(attempts))
        pairs = zip(accuracies(attempts), accuracies(answers), strict=True)
        if changes := [after - before for before, after in pairs if before is not None and after is not None]:
            result.metrics["fixed"] = [float(change > 0) for change in changes]
            result.metrics["broken"] = [float(change < 0) for change in changes]
        return result

    def solve(self, problem: Problem) -> list[Sample]:
        config, temperature = self.config, self.config.evaluation_temperature
        turns = super().solve(problem)
        for _ in range(config.eval_rounds):
            (feedback,) = self._critique([problem], turns[-1:], 1, temperature)
            messages = self._follow_up(
                problem, turns[-1], config.revision_template, feedback=self._advice(quoted(feedback.reply))
            )
            (reply,) = self.policy.sample([messages], "actor", config.max_new_tokens, temperature)
            turns += [feedback, Sample("revision", reply, parent=feedback)]
        return turns

    def _critique(
        self,
        problems: Sequence[Problem],
        answers: Sequence[Sample],
        times: int,
        temperature: float,
        training: bool = False,
    ) -> list[Sample]:
        config, diagnostics = self.config, self.diagnose(problems, answers, training=training)
        notes = [self.policy.shorten(text, config.max_diagnostic_tokens) for text in diagnostics]
        conversations = [
            self._follow_up(problem, answer, config.critique_template, diagnostics=note)
            for problem, answer, note in zip(problems, answers, notes, strict=True)
        ]
        replies = self.policy.sample(
            repeat(conversations, times), self._critic, config.max_feedback_tokens, temperature
        )
        return [Sample("feedback", r, parent=answer) for r, answer in zip(replies, repeat(answers, times), strict=True)]

    def _revise(
        self,
        problems: Sequence[Problem],
        feedbacks: Sequence[Sample],
        temperature: float,
        instead: Sequence[str] | None = None,
        role: str = "revision",
    ) -> list[Sample]:
        """Revise the answers that the feedbacks are on, by their text or by `instead`."""
        config, conversations = self.config, []
        for problem, feedback, text in zip(
            problems, feedbacks, instead or [quoted(f.reply) for f in feedbacks], strict=True
        ):
            assert feedback.parent is not None
            text = self._advice(text)
            conversations.append(self._follow_up(problem, feedback.parent, config.revision_template, feedback=text))
        revisions = self.answer(role, problems, conversations, "actor", temperature)
        parents = feedbacks if instead is None else [feedback.parent for feedback in feedbacks]
        return [replace(revision, parent=parent) for revision, parent in zip(revisions, parents, strict=True)]

    def _advice(self, feedback: str) -> str:
        return self.policy.shorten(feedback, self.config.max_feedback_tokens + RETOKENISING)

    def _follow_up(self, problem: Problem, answer: Sample, template: str, **values: str) -> Messages:
        """The problem and the answer come first in both roles' conversations, so their KV is shared."""
        limit = self.config.max_new_tokens + RETOKENISING
        turn = as_turn(answer.reply, self.policy, limit)
        attempt = self.policy.shorten(quoted(answer.reply), limit) if "{attempt}" in template else ""
        request = fill(template, problem=problem.messages[-1]["content"], attempt=attempt, **values)
        return [*problem.messages, {"role": "assistant", "content": turn}, {"role": "user", "content": request}]

    def _utilities(self, problems: list[Problem], attempts: list[Sample], revisions: list[Sample]) -> list[float]:
        """U(f, a) of each revision: its change in reward, under `influence` as far as the feedback caused it."""
        config = self.config
        pairs = zip(rewards(attempts), rewards(revisions), strict=True)
        gains = [0.0 if before is None or after is None else after - before for before, after in pairs]
        if not config.utility_weight or config.actor == "frozen":
            return [0.0] * len(gains)
        if config.utility == "gain":
            return gains
        changed = [n for n, gain in enumerate(gains) if gain]
        unadvised = [
            self.policy.move(
                revisions[n].reply,
                self._follow_up(problems[n], attempts[n], config.revision_template, feedback=NO_FEEDBACK),
            )
            for n in changed
        ]
        for n, logp in zip(changed, self.policy.score(unadvised, "actor"), strict=True):
            lift = sum(revisions[n].reply.logp or ()) - sum(logp)
            gains[n] *= math.tanh(max(0.0, lift) / math.sqrt(len(logp)))
        return gains

    def _critic_score(self, revised: Scores) -> float | None:
        """Q + λ·(Q − Q*): the best revision stands in for the actor's best response."""
        q = mean(revised)
        return None if q is None else q + self.config.utility_weight * (q - max(known(revised)))

    def _examples(
        self, samples: list[Sample], scores: Scores, siblings: int, weight: float, utilities: list[float] | None = None
    ) -> list[Example]:
        utilities = utilities or [0.0] * len(samples)
        totals = [_add(s, self.config.utility_weight * u) for s, u in zip(scores, utilities, strict=True)]
        return [
            Example(sample.reply, score, baseline, utility, weight)
            for sample, score, baseline, utility in zip(
                samples, scores, leave_one_out(totals, siblings), utilities, strict=True
            )
            if score is not None and baseline is not None
        ]


def _add(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a + b


def _controls(problems: Sequence[Problem], feedbacks: Sequence[Sample]) -> dict[str, list[str]]:
    """Texts in the feedback's place, which tell the critic's words from the worth of a second try."""
    controls = {"no_feedback": [NO_FEEDBACK] * len(problems)}
    copies = sum(problem is problems[0] for problem in problems)  # a problem's samples are adjacent
    if copies < len(problems):
        controls["swapped_feedback"] = [quoted(f.reply) for f in [*feedbacks[copies:], *feedbacks[:copies]]]
    return controls


METHOD = Binac
