"""The largest of six numbers. A 135M model answers in the right form from the start, and mostly with a wrong number."""

import random
from typing import Any

from binac_fast.problem import Problem
from binac_fast.tasks.task import Task
from binac_fast.tasks.toy.generated import split_by, turns
from binac_fast.tasks.toy.numbers import number_reward

DRAWS = 20_000
NUMBERS = 6
EXAMPLES = turns("Largest of 52, 17, 68, 40, 25, 33?", "68", "Largest of 21, 46, 13, 39, 74, 58?", "74")


def defaults(device: str) -> dict[str, Any]:
    return {
        "temperature": 0.8,
        "critic_temperature": 0.8,
        "critique_template": "{problem}\nCheck that. {diagnostics}",  # the problem first, where both turns share it
        "revision_template": "{problem}\nHint: {feedback}",
        "max_new_tokens": 6,
        "max_feedback_tokens": 6,
        "lr": 3e-4,
    }


def generate() -> Task:
    rng, keyed = random.Random(0), []
    for _ in range(DRAWS):
        numbers = rng.sample(range(10, 100), NUMBERS)
        question = f"Largest of {', '.join(map(str, numbers))}?"
        keyed.append((str(sorted(numbers)), Problem(question, {"answer": str(max(numbers))}, examples=EXAMPLES)))
    return split_by(keyed, number_reward)
