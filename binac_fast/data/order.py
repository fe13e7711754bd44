"""The order in which training problems come: each epoch is a new shuffle, fixed by the seed."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from binac_fast.config.code import name_of
from binac_fast.problem import Problem


def draw(problems: Sequence[Problem], seed: int, start: int, count: int) -> list[Problem]:
    places = (divmod(position, len(problems)) for position in range(start, start + count))
    return [problems[_order(len(problems), seed, epoch)[offset]] for epoch, offset in places]


def fingerprint(problems: Sequence[Problem]) -> str:
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(ascii((problem.messages, sorted(_repeatable(dict(problem.columns)).items()))).encode())
    return digest.hexdigest()


def _repeatable(value: Any) -> Any:
    """A set, or an object that prints its address, would print differently in the next process."""
    if type(value) is dict:
        return {key: _repeatable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_repeatable, value))
    if isinstance(value, set | frozenset):
        return sorted(ascii(_repeatable(item)) for item in value)
    return value if isinstance(value, str | bytes) or " at 0x" not in repr(value) else name_of(value)


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> list[int]:
    import numpy as np  # not above: --help reads the tasks' defaults

    return np.random.default_rng([seed, epoch]).permutation(size).tolist()
