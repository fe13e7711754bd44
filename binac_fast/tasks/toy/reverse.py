"""Write a number backwards. A 135M model almost never does so unaided, which makes the reward sparse."""

import zlib
from collections.abc import Sequence
from itertools import permutations
from typing import Any

from binac_fast.problem import Problem
from binac_fast.tasks.task import Task
from binac_fast.tasks.toy.generated import split_by
from binac_fast.tasks.toy.numbers import number_reward

QUESTION = "Write the digits of {} in reverse order."


def defaults(device: str) -> dict[str, Any]:
    return {"max_new_tokens": 12, "eval_size": 100}


def generate(examples: Sequence[dict[str, str]] = ()) -> Task:
    """A problem's side is set by its digits in any order, so no held-out answer occurs in training."""
    numbers = sorted(map("".join, permutations("123456789", 3)), key=lambda number: zlib.crc32(number.encode()))
    problems = {n: Problem(QUESTION.format(n), {"answer": n[::-1]}, examples=examples) for n in numbers}
    return split_by((("".join(sorted(number)), problem) for number, problem in problems.items()), number_reward)
