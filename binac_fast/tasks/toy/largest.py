"""The largest of six numbers. A 135M model answers in the right form from the start, and mostly with a wrong number."""

import random
from collections.abc import Iterator
from typing import ClassVar

from binac_fast.problem import Problem
from binac_fast.tasks.toy.generated import KeyedTask, turns
from binac_fast.tasks.toy.numbers import number_reward

DRAWS = 20_000
NUMBERS = 6


class Largest(KeyedTask):
    defaults: ClassVar = {
        "temperature": 0.8,
        "critic_temperature": 0.8,
        "critique_template": "{problem}\nCheck that. {diagnostics}",  # the problem first, where both turns share it
        "revision_template": "{problem}\nHint: {feedback}",
        "max_new_tokens": 6,
        "max_feedback_tokens": 6,
        "lr": 3e-4,
    }
    examples = turns("Largest of 52, 17, 68, 40, 25, 33?", "68", "Largest of 21, 46, 13, 39, 74, 58?", "74")
    reward = staticmethod(number_reward)

    def keyed_problems(self) -> Iterator[tuple[str, Problem]]:
        rng = random.Random(0)
        for _ in range(DRAWS):
            numbers = rng.sample(range(10, 100), NUMBERS)
            yield str(sorted(numbers)), self.problem(f"Largest of {', '.join(map(str, numbers))}?", str(max(numbers)))
