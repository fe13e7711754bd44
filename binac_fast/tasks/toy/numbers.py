"""Generated number problems, from some that a 135M model can learn to some that a 2B model gets wrong."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from binac_fast.problem import Problem
from binac_fast.rewards import Score
from binac_fast.rewards.columns import Texts, rows
from binac_fast.tasks.toy.generated import KeyedTask, turns

DRAWS = 20_000
Drawn = tuple[str, int, Sequence[int]]  # question, answer, operands
# Two worked turns show the form of an answer, so the untrained model finishes its replies and a base model has a
# pattern to follow. All problems share them, and they are computed once a step.
EXAMPLES = turns("What is 7 * 8 + 1?", "57", "What is the smallest of 52, 17 and 40?", "17")

NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?"
MARKED = re.compile(rf"(?:\bis\b|\bequals\b|=|\banswer\b|\\boxed)[\s:*$\{{(]*({NUMBER})", re.IGNORECASE)


def number_reward(completions: Texts, answer: Sequence[str], **_: Any) -> list[Score]:
    pairs = [(marked_number(reply), gold) for reply, gold in rows(completions, answer=answer)]
    return [Score(number == float(gold), parsed=number is not None) for number, gold in pairs]


class Numbers(KeyedTask):
    defaults: ClassVar = {
        "temperature": 0.8,
        "critic_temperature": 0.8,
        "critique_template": "{diagnostics}\nCheck that. {problem}",
        "revision_template": "Hint: {feedback}\n{problem}",
        "cuda": {"max_new_tokens": 128, "max_feedback_tokens": 64},
        "cpu": {
            "steps": 45,
            "problems": 8,
            "max_new_tokens": 20,
            "max_feedback_tokens": 8,
            "eval_size": 200,
            "lr": 3e-4,
        },
    }
    examples = EXAMPLES
    reward = staticmethod(number_reward)

    def keyed_problems(self) -> Iterator[tuple[str, Problem]]:
        """The key is the kind and the sorted operands, so no held-out problem is trained on in another order."""
        rng = random.Random(0)
        for index in range(DRAWS):
            kind = KINDS[index % len(KINDS)]
            question, answer, operands = kind(rng)
            yield f"{kind.__name__}{sorted(operands)}", self.problem(question, str(answer))


def marked_number(reply: str) -> float | None:
    """Return a reply's only number, or its last if marked as the result. An echoed question or a hedge gives None."""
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
