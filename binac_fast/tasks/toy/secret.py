"""Only the critic is told a digit that the actor must give, so every reward above chance came through feedback.

Its diagnostics reveal the answer, in evaluation too: that is its purpose.
"""

import random
import re
import string
from collections.abc import Sequence
from typing import Any, ClassVar

from binac_fast.problem import Problem
from binac_fast.rewards import Score
from binac_fast.rewards.columns import final_text
from binac_fast.tasks.toy.generated import GeneratedTask

THINGS = ("lock", "safe", "door", "box", "gate", "chest", "drawer", "locker", "cabinet", "vault", "case", "shed")
COLOURS = ("red", "blue", "green", "black", "white", "grey", "yellow", "brown")
HELD_OUT = 2  # the first of THINGS


def secret_reward(completions: Sequence[str], answer: Sequence[str], **_: Any) -> list[Score]:
    """The reply must name the digit and no other number."""
    named = [set(re.findall(r"\d+", final_text(completion))) for completion in completions]
    return [Score(numbers == {gold}, parsed=len(numbers) == 1) for numbers, gold in zip(named, answer, strict=True)]


class Secret(GeneratedTask):
    defaults: ClassVar = {
        "steps": 50,
        "problems": 4,
        "eval_size": 100,
        "max_new_tokens": 10,
        "max_feedback_tokens": 8,
        "temperature": 0.7,
        "revision_template": "{feedback}\nWhich digit?",
        "binac": {"group_size": 1, "feedbacks": 4, "explore_share": 0.5, "revision_context": "problem"},
        "cpu": {"critic_lr": 1e-3},
    }
    reward = staticmethod(secret_reward)
    diagnoses_free_questions = False

    def problems(self) -> list[Problem]:
        return self._questions(THINGS[HELD_OUT:])

    def eval_problems(self) -> list[Problem]:
        return self._questions(THINGS[:HELD_OUT])

    def diagnose(self, problem: Problem, reply: str) -> str:
        """The digit stands between two that mean nothing, so a critic that only echoes its notes is of little use."""
        key = problem.columns["answer"]
        shelf, row = random.Random(f"{problem.prompt}{key}").sample(sorted(set(string.digits) - {key}), 2)
        return f"Notes: shelf {shelf}, key {key}, row {row}."

    def _questions(self, things: Sequence[str]) -> list[Problem]:
        prompts = [f"One digit opens the {colour} {thing}. Which digit?" for colour in COLOURS for thing in things]
        return [self.problem(prompt, str(digit)) for prompt in prompts for digit in range(10)]
