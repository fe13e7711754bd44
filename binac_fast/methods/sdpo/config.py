"""SDPO's settings, with the names of TRL's SDPOConfig."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from binac_fast.config import Length, Positive, setting
from binac_fast.methods.grpo.config import GrpoConfig
from binac_fast.methods.lengths import RETOKENISING, filled_length

REPROMPT = "{prompt}{solution}{feedback}\n\nWrite a correct answer."
SOLUTION = "\n\nThis answer is correct:\n{successful_previous_attempt}"
FEEDBACK = "\n\nA check of a wrong answer said:\n{feedback_raw}"
FIELDS = {
    "reprompt": ("prompt", "solution", "feedback"),
    "solution": ("successful_previous_attempt",),
    "feedback": ("feedback_raw",),
}


class SdpoConfig(GrpoConfig):
    distillation_weight: Annotated[float, Field(ge=0, le=1)] = setting(
        0.1, "the share of self-distillation in the loss; the rest is GRPO's", common=True
    )
    distillation_is_clip: Positive = setting(2.0, "the cap on the importance ratio in self-distillation")
    teacher_model_kind: Literal["ema", "live", "base"] = setting(
        "ema", "the teacher: a moving average of the actor, the actor, or the base model"
    )
    teacher_update_rate: Annotated[float, Field(ge=0, le=1)] = setting(
        0.05, "how far the average moves towards the actor at each update"
    )
    use_successful_as_teacher: bool = setting(True, "show the teacher a right reply of the group")
    success_reward_threshold: float | None = setting(
        None, "the least reward of a right reply; unless given, accuracy decides"
    )
    dont_reprompt_on_self_success: bool = setting(True, "a reply is never shown to its own teacher")
    include_environment_feedback: bool = setting(True, "show the teacher the diagnostics of a wrong reply")
    environment_feedback_only_without_solution: bool = setting(
        False, "show the diagnostics only to a teacher that is shown no right reply"
    )
    reprompt_template: str = setting(REPROMPT, "the teacher's turn, with {prompt}, {solution} and {feedback}")
    solution_template: str = setting(SOLUTION, "the template of {solution}, with {successful_previous_attempt}")
    feedback_template: str = setting(FEEDBACK, "the template of {feedback}, with {feedback_raw}")

    @model_validator(mode="after")
    def _teacher_reads_something(self) -> "SdpoConfig":
        if not (self.use_successful_as_teacher or self.include_environment_feedback):
            raise ValueError("the teacher needs --use-successful-as-teacher or --include-environment-feedback")
        for name, fields in FIELDS.items():
            for field in fields:
                if f"{{{field}}}" not in getattr(self, f"{name}_template"):
                    raise ValueError(f"--{name}-template must hold {{{field}}}")
        return self

    @property
    def teacher(self) -> str | None:
        """The name of the teacher's adapter, or None for the base model."""
        return {"ema": "teacher", "live": "actor", "base": None}[self.teacher_model_kind]

    def learning_rates(self) -> dict[str, float | None]:
        return {"actor": self.lr, "teacher": None} if self.teacher == "teacher" else {"actor": self.lr}

    def starting_adapters(self) -> dict[str, str | None]:
        return dict.fromkeys(self.learning_rates(), self.init_adapter)

    def longest(self, prompt_tokens: int, length: Length) -> int:
        reply = self.max_new_tokens + RETOKENISING
        solution = filled_length(self.solution_template, length, successful_previous_attempt=reply)
        feedback = filled_length(self.feedback_template, length, feedback_raw=self.max_diagnostic_tokens)
        turn = filled_length(self.reprompt_template, length, prompt=prompt_tokens, solution=solution, feedback=feedback)
        return turn + self.max_new_tokens
