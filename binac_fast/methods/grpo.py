"""GRPO: one turn, and the group's mean reward as the baseline. The settings have TRL's names and meanings."""

from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Literal

from pydantic import Field

from binac_fast.config import Config, Count, setting
from binac_fast.types import Example, Rollout, Update
from binac_fast.methods._base import Method
from binac_fast.methods._groups import Scores, deviation, groups, mean, repeat, reward_metrics, rewards
from binac_fast.problem import Problem
from binac_kernels.head import Objective

STD_FLOOR = 1e-4
CISPO_CAP = 5.0


class GrpoConfig(Config):
    group_size: Annotated[int, Field(ge=2)] = setting(8, "attempts a problem")
    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo"] = setting("dapo", "as in TRL")
    scale_rewards: Literal["group", "batch", "none"] = setting("group", "whose std divides the advantage")
    importance_sampling_level: Literal["token", "sequence"] = setting("token", "what has an importance ratio")
    mask_truncated_completions: bool = setting(False, "do not train on replies that were cut off")
    num_iterations: Count = setting(1, "optimiser steps on each batch")
    use_bias_correction_kl: bool = setting(True, "multiply each token's KL term by its importance ratio")

    @property
    def upper_epsilon(self) -> float:
        """For cispo it bounds the ratio itself, so --epsilon in its place would clip every token."""
        return CISPO_CAP if self.loss_type == "cispo" and self.epsilon_high is None else super().upper_epsilon


class Grpo(Method[GrpoConfig]):
    Config = GrpoConfig

    def collect(self, problems: Sequence[Problem], step: int) -> Rollout:
        config = self.config
        samples = self.attempt(repeat(problems, config.group_size), config.temperature)
        replies, scores = [sample.reply for sample in samples], rewards(samples)
        examples = [
            Example(reply, advantage, weight=1 / len(reply.ids) if config.loss_type == "grpo" else 1.0)
            for reply, advantage in zip(replies, self._advantages(scores), strict=True)
            if not (config.mask_truncated_completions and reply.cut_off)
        ]
        tokens = sum(len(example.reply.ids) for example in examples)
        normaliser = {"grpo": len(replies), "dr_grpo": len(replies) * config.max_new_tokens}.get(
            config.loss_type, tokens
        )
        kind: Literal["cispo", "clip"] = "cispo" if config.loss_type == "cispo" else "clip"
        objective = Objective(epsilon=config.epsilon, epsilon_high=config.upper_epsilon, beta=config.beta, kind=kind)
        by_sequence = config.importance_sampling_level == "sequence"
        update = Update(
            "actor", examples, normaliser, objective, by_sequence, weighted_kl=config.use_bias_correction_kl
        )
        return Rollout(samples, reward_metrics(samples, config.group_size), [update] * config.num_iterations)

    def _advantages(self, scores: Scores) -> list[float]:
        scaling = self.config.scale_rewards
        batch_deviation = deviation(chain(*self.world.gather(scores))) if scaling == "batch" else 0.0
        advantages = []
        for group in groups(scores, self.config.group_size):
            centre = mean(group) or 0.0
            scale = {"group": deviation(group) + STD_FLOOR, "batch": batch_deviation + STD_FLOOR, "none": 1.0}[scaling]
            advantages += [0.0 if score is None else (score - centre) / scale for score in group]
        return advantages


METHOD = Grpo
