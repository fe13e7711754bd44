"""What the generated tasks share."""

import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from binac_fast.problem import Problem
from binac_fast.rewards import Score
from binac_fast.rewards.columns import Texts, rows
from binac_fast.tasks.split import wordings
from binac_fast.tasks.task import Task

HELD_OUT_SHARE = 5  # one problem in this many


def turns(*texts: str) -> list[dict[str, str]]:
    """The user and the assistant speak in turn."""
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def split_by(keyed: Iterable[tuple[str, Problem]], reward: Callable[..., Any]) -> Task:
    """Problems that share a key go to the same side."""
    train: list[Problem] = []
    test: dict[str, Problem] = {}
    for key, problem in keyed:
        if zlib.crc32(key.encode()) % HELD_OUT_SHARE:
            train.append(problem)
        else:
            test.setdefault(str(problem.prompt), problem)
    return Task(train, [*test.values()], reward, held_out=wordings(test.values()))


def exact_scores(completions: Texts, answer: Sequence[str], form: re.Pattern[str]) -> list[Score]:
    """The whole reply must be the answer. It counts as parsed if it has the answer's `form`."""
    pairs = [(reply.strip(), gold) for reply, gold in rows(completions, answer=answer)]
    return [Score(reply == gold, parsed=bool(form.fullmatch(reply))) for reply, gold in pairs]
