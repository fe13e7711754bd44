"""Write a number backwards. A 135M model almost never does so unaided, which makes the reward sparse."""

import zlib
from collections.abc import Iterator
from itertools import permutations
from typing import ClassVar

from binac_fast.problem import Problem
from binac_fast.tasks.toy.generated import KeyedTask, turns
from binac_fast.tasks.toy.numbers import number_reward

QUESTION = "Write the digits of {} in reverse order."


class Reverse(KeyedTask):
    defaults: ClassVar = {"max_new_tokens": 12, "eval_size": 100}
    reward = staticmethod(number_reward)

    def keyed_problems(self) -> Iterator[tuple[str, Problem]]:
        """The key is the sorted digits, so no held-out answer occurs in training."""
        numbers = sorted(map("".join, permutations("123456789", 3)), key=lambda number: zlib.crc32(number.encode()))
        for number in numbers:
            yield "".join(sorted(number)), self.problem(QUESTION.format(number), number[::-1])


class ReverseShown(Reverse):
    """The same problems after two worked turns, with which a 135M model is sometimes right."""

    defaults: ClassVar = Reverse.defaults | {"max_new_tokens": 6}
    examples = turns(QUESTION.format(517), "715", QUESTION.format(386), "683")  # both are training problems
