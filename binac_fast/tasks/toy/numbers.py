"""Generated number problems, from some that a 135M model can learn to some that a 2B model gets wrong."""

import random
import re
from collections.abc import Callable, Sequence
from typing import Any

from binac_fast.problem import Problem
from binac_fast.rewards import Score
from binac_fast.rewards.columns import Texts, rows
from binac_fast.tasks.task import Task
from binac_fast.tasks.toy.generated import split_by, turns

DRAWS = 20_000
Drawn = tuple[str, int, Sequence[int]]  # question, answer, operands
# Two worked turns show the form of an answer, so the untrained model finishes its replies and a base model has a
# pattern to follow. All problems share them, and they are computed once a step.
EXAMPLES = turns("What is 7 * 8 + 1?", "57", "What is the smallest of 52, 17 and 40?", "17")

NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?"
MARKED = re.compile(rf"(?:\bis\b|\bequals\b|=|\banswer\b|\\boxed)[\s:*$\{{(]*({NUMBER})", re.IGNORECASE)


def defaults(device: str) -> dict[str, Any]:
    shared = {
        "temperature": 0.8,
        "critic_temperature": 0.8,
        "critique_template": "{diagnostics}\nCheck that. {problem}",
        "revision_template": "Hint: {feedback}\n{problem}",
    }
    if device == "cuda":
        return shared | {"max_new_tokens": 128, "max_feedback_tokens": 64}
    sizes = {"steps": 45, "problems": 8, "max_new_tokens": 20, "max_feedback_tokens": 8, "eval_size": 200}
    return shared | sizes | {"lr": 3e-4}


def generate() -> Task:
    """A problem's side is set by its kind and operands in any order, so no held-out one is trained on reworded."""
    rng, keyed = random.Random(0), []
    for index in range(DRAWS):
        kind = KINDS[index % len(KINDS)]
        question, answer, operands = kind(rng)
        problem = Problem(question, {"answer": str(answer)}, examples=EXAMPLES)
        keyed.append((f"{kind.__name__}{sorted(operands)}", problem))
    return split_by(keyed, number_reward)


def number_reward(completions: Texts, answer: Sequence[str], **_: Any) -> list[Score]:
    pairs = [(marked_number(reply), gold) for reply, gold in rows(completions, answer=answer)]
    return [Score(number == float(gold), parsed=number is not None) for number, gold in pairs]


def marked_number(reply: str) -> float | None:
    """A reply's only number, or its last if marked as a result. An echo of the question or a hedge gives none."""
    numbers = list(re.finditer(NUMBER, reply))
    if re.search(r"\d\W+or\b", reply):
        return None
    if len(numbers) == 1 or (numbers and any(mark.end() == numbers[-1].end() for mark in MARKED.finditer(reply))):
        return float(numbers[-1][0].replace(",", ""))
    return None


def _largest(rng: random.Random) -> Drawn:
    a, b, c = operands = rng.sample(range(10, 100), 3)
    return f"What is the largest of {a}, {b} and {c}?", max(operands), operands


def _sum(rng: random.Random) -> Drawn:
    a, b = rng.randrange(10, 90), rng.randrange(2, 10)
    return f"What is {a} + {b}?", a + b, [a, b]


def _two_steps(rng: random.Random) -> Drawn:
    a, b, c = rng.randrange(12, 100), rng.randrange(3, 30), rng.randrange(10, 36)
    return f"What is {a} * {b} - {c}?", a * b - c, [a, b, c]


KINDS: tuple[Callable[[random.Random], Drawn], ...] = (_largest, _largest, _largest, _sum, _two_steps)
