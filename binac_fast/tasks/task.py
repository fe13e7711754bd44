"""What a task is given and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from binac_fast.errors import UserError
from binac_fast.problem import Problem

Diagnose = Callable[[Sequence[Problem], Sequence[str]], list[str]]


@dataclass(frozen=True)
class TaskOptions:
    data: str | None = None  # a file, or a Hub id as OWNER/NAME[:CONFIG][:SPLIT]
    eval_data: str | None = None  # the same; without it a share of `data` is held out
    columns: Mapping[str, str] = field(default_factory=dict)  # role -> the file's column
    eval_size: int | None = None  # at most this many evaluation problems; None: all
    unsafe_code: bool = False  # run generated code outside the sandbox
    own_reward: bool = False  # the user brings a reward or a judge, so no answer column is needed
    training: bool = True  # False: `train` stays empty, and `test` is what training would have held out
    env: str | None = None  # FILE.py:CLASS
    raw_prompts: bool = False  # string prompts will be fed as they are, so they may hold a rendered chat

    def refuse_data(self, task: str) -> None:
        if self.data or self.eval_data:
            raise UserError(f"the task {task} is generated and reads no --data or --eval-data")


def ungraded(completions: Sequence[Any]) -> list[None]:
    """The reward of problems that have none, or whose environment gives it."""
    return [None] * len(completions)


@dataclass(frozen=True)
class Task:
    train: list[Problem]
    test: list[Problem]
    reward: Callable[..., Any] = ungraded  # TRL's convention, fed from Problem.columns
    # What the critic may read about each attempt: only what a user would also have at test time.
    diagnose: Diagnose | None = None
    dropped: Mapping[str, int] = field(default_factory=dict)  # reason -> how many rows or columns, shown at start-up
    held_out: frozenset[bytes] = frozenset()  # the wordings of the whole evaluation set, of which `test` is a sample
    too_long: int = 0  # evaluation problems that were left out for their length
