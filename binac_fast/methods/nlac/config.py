"""NLAC's settings."""

from itertools import chain
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from binac_fast.config import Count, Length, Positive, Size, setting, starting_adapter
from binac_fast.config.base import MOST_REPLIES
from binac_fast.config.templates import FIELD
from binac_fast.methods.episode_config import EpisodeConfig
from binac_fast.methods.lengths import RETOKENISING, filled_length, turn_overhead

SUCCESSOR = "Will that reply lead to success? Say Good or Bad, then what happens next and what would be better."
BACKUP = (
    "That reply earned the reward {reward}. {observation}\n\nWhat follows: {future}\n\n"
    "Judge the reply, as if foreseeing all this. Begin with the word Good if it leads to success, else Bad. "
    "Then say briefly what happens next and what would be better."
)
REFINEMENT = "Critique: {critique}\n\nGive your reply again, improved if it can be.\n\n{request}"
ENDINGS = {True: "It ends in success.", False: "It ends in failure."}
TEMPLATE_FIELDS = {  # (required, optional)
    "successor": (set(), set()),
    "backup": ({"future"}, {"reward", "observation"}),
    "refinement": ({"critique"}, {"request"}),
}
REWARD_TOKENS = 13  # the characters of the longest number in the format g


class NlacConfig(EpisodeConfig):
    CPU: ClassVar[dict[str, Any]] = EpisodeConfig.CPU | {
        "replay_batch": 16,
        "temperature": 0.7,
        # The CPU's default model can neither write a backup nor follow a critique.
        "backup": "template",
        "distil": "best",
        "target_rate": 0.2,
    }

    group_size: Count = setting(1, "attempts for each problem")
    replay_size: Count = setting(2048, "the latest transitions that are kept")
    replay_batch: Count = setting(64, "transitions replayed a step, over all processes", common=True)
    minibatches: Count = setting(1, "optimiser steps that the replayed transitions are divided among")
    priority_exponent: Annotated[float, Field(ge=0, le=1)] = setting(
        0.5, "a transition's chance of replay is proportional to the critic's loss to this power"
    )
    backup: Literal["model", "template"] = setting("model", "what writes the critic's target")
    target_rate: Annotated[float, Field(gt=0, le=1)] = setting(
        0.005, "how far the target moves towards the critic at each update"
    )
    refinements: Count = setting(1, "refined actions after each critique")
    distil: Literal["refined", "best"] = setting(
        "refined", "which actions the actor imitates; best: only the one that the critic prefers"
    )
    critic_warmup: Size = setting(0, "steps in which only the critic trains")
    critic_lr: Positive | None = setting(None, "the critic's learning rate; --lr unless given")
    init_critic: str | None = starting_adapter("a PEFT LoRA folder that the critic starts from")
    successor_template: str = setting(SUCCESSOR, "the critic's turn after an action", use="evaluation")
    backup_template: str = setting(BACKUP, "the target's turn, with {future}, {observation} and {reward}")
    refinement_template: str = setting(REFINEMENT, "the refinement's turn, with {critique} and {request}")

    @model_validator(mode="after")
    def _workable(self) -> "NlacConfig":
        if self.minibatches > self.replay_batch:
            raise ValueError(f"--minibatches {self.minibatches} is more than --replay-batch {self.replay_batch}")
        if self.replay_batch * self.refinements > MOST_REPLIES:
            raise ValueError(f"--replay-batch times --refinements must not exceed {MOST_REPLIES:,}")
        every = {field for fields in TEMPLATE_FIELDS.values() for field in chain(*fields)}
        for name, (required, optional) in TEMPLATE_FIELDS.items():
            found = every.intersection(FIELD.findall(getattr(self, f"{name}_template")))
            for field in sorted(required - found):
                raise ValueError(f"--{name}-template must hold {{{field}}}")
            for field in sorted(found - required - optional):
                raise ValueError(f"--{name}-template has no field {{{field}}}")
        return self

    def learning_rates(self) -> dict[str, float | None]:
        return {"actor": self.lr, "critic": self.critic_lr or self.lr, "target": None}

    def starting_adapters(self) -> dict[str, str | None]:
        return {"actor": self.init_adapter, "critic": self.init_critic, "target": self.init_critic}

    def longest(self, prompt_tokens: int, length: Length) -> int:
        critique, observation = self.max_feedback_tokens + RETOKENISING, self.max_observation_tokens
        future = max(critique, *map(length, ENDINGS.values()))
        backup = filled_length(
            self.backup_template, length, future=future, observation=observation, reward=REWARD_TOKENS
        )
        refinement = filled_length(self.refinement_template, length, critique=critique, request=observation)
        turn = max(max(backup, length(self.successor_template)) + critique, refinement + self.max_new_tokens)
        return self.longest_state(prompt_tokens) + self.max_new_tokens + 2 * RETOKENISING + turn_overhead(length) + turn
