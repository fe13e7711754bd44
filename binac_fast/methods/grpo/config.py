"""GRPO's settings, with TRL's names and meanings."""

from typing import Annotated, Literal

from pydantic import Field

from binac_fast.config import Count, Length, setting
from binac_fast.methods.episode_config import EpisodeConfig

CISPO_CAP = 5.0


class GrpoConfig(EpisodeConfig):
    group_size: Annotated[int, Field(ge=2)] = setting(8, "attempts for each problem")
    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo"] = setting(
        "dapo", "the loss and its normaliser, as in TRL", common=True
    )
    scale_rewards: Literal["group", "batch", "none"] = setting(
        "group", "the rewards whose standard deviation divides the advantage"
    )
    importance_sampling_level: Literal["token", "sequence"] = setting(
        "token", "one importance ratio for each token, or for each reply"
    )
    mask_truncated_completions: bool = setting(False, "do not train on replies that were cut off")
    num_iterations: Count = setting(1, "optimiser steps on each batch")
    use_bias_correction_kl: bool = setting(True, "multiply each token's KL term by its importance ratio")
    dynamic_sampling: bool = setting(False, "draw further problems until --problems groups have mixed results")
    max_oversampling: Count = setting(8, "with --dynamic-sampling, a step draws at most this many times --problems")

    @property
    def upper_epsilon(self) -> float:
        """For cispo this caps the ratio itself, so the usual default of --epsilon would clip every token."""
        return CISPO_CAP if self.loss_type == "cispo" and self.epsilon_high is None else super().upper_epsilon

    @property
    def most_problems(self) -> int:
        return self.problems * (self.max_oversampling if self.dynamic_sampling else 1)

    def longest(self, prompt_tokens: int, length: Length) -> int:
        return self.longest_state(prompt_tokens) + self.max_new_tokens
