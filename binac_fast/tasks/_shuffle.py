"""The order in which training problems come: each epoch is a new shuffle, fixed by the seed."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache

from binac_fast.problem import Problem


def draw(problems: Sequence[Problem], seed: int, start: int, count: int) -> list[Problem]:
    places = (divmod(position, len(problems)) for position in range(start, start + count))
    return [problems[_order(len(problems), seed, epoch)[offset]] for epoch, offset in places]


def fingerprint(problems: Sequence[Problem]) -> str:
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(ascii((problem.messages, sorted(problem.columns.items()))).encode())
    return digest.hexdigest()


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> list[int]:
    import numpy as np  # not above: --help reads the tasks' defaults

    return np.random.default_rng([seed, epoch]).permutation(size).tolist()
