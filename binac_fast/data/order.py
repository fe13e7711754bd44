"""The order in which training problems come: each epoch is a new shuffle, fixed by the seed."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from binac_fast.config.code import name_of
from binac_fast.problem import Problem


def draw(problems: Sequence[Problem], seed: int, start: int, count: int) -> list[Problem]:
    """Return `count` problems from position `start` of the endless sequence of shuffled epochs."""
    places = (divmod(position, len(problems)) for position in range(start, start + count))
    return [problems[_order(len(problems), seed, epoch)[offset]] for epoch, offset in places]


def fingerprint(problems: Sequence[Problem]) -> str:
    """Hash the problems in their order, so that a resumed run can tell whether its data has changed."""
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(ascii((problem.messages, sorted(_repeatable(dict(problem.columns)).items()))).encode())
    return digest.hexdigest()


def _repeatable(value: Any) -> Any:
    """Replace sets, and objects that print their address, by values that print alike in every process."""
    if type(value) is dict:
        return {key: _repeatable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_repeatable, value))
    if isinstance(value, set | frozenset):
        return sorted(ascii(_repeatable(item)) for item in value)
    return value if isinstance(value, str | bytes) or " at 0x" not in repr(value) else name_of(value)


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> list[int]:
    import numpy as np  # imported late, since --help imports this module

    return np.random.default_rng([seed, epoch]).permutation(size).tolist()
