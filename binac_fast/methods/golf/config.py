"""GOLF's settings."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from binac_fast.config import Config, Count, Length, Positive, setting
from binac_fast.methods.lengths import filled_length

REFINEMENT = "{problem}\n\n{failures}\n\nWrite a correct answer that stands alone."


class GolfConfig(Config):
    group_size: Annotated[int, Field(ge=2)] = setting(8, "attempts for each problem")
    injection_threshold: float | None = setting(
        None, "tau: a group whose mean reward is lower gets a right refinement; 1 / --group-size unless given"
    )
    shaping: Positive = setting(0.1, "the constant in an injected token's objective, u / (u + shaping)")
    injected_ratio: Literal["probability", "importance"] = setting(
        "probability", "u: the token's probability, or that over its probability under the refinement prompt"
    )
    reveal_answer: bool = setting(False, "state the gold answer in each critique", common=True)
    max_failure_tokens: Count | None = setting(
        None, "tokens for the failures and critiques in a refinement prompt; unless given, enough for two"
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
