"""Where a stored run stands. Nothing here loads torch, so that a report is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from binac_fast.config import Config
from binac_fast.errors import UserError
from binac_fast.runs.disk import read_json

FORMAT = 1  # every later version must open it

T = TypeVar("T")


@dataclass
class Progress:
    """Where a run stands. With the seed, `step` fixes the random numbers and the schedule, and `drawn` the data."""

    step: int = 0
    drawn: int = 0  # training problems so far
    reserved: list[int] = field(default_factory=list)  # where the next steps' first problems lie in the data's order
    oldest_weights: int = 0  # the earliest step whose weights may still sample; older ones were not checkpointed
    generated_tokens: int = 0
    critic_endpoint_tokens: int | None = None  # generated at --critic-url; None in a run without one
    seconds: float = 0.0  # spent in training steps
    processor_seconds: float = 0.0  # spent in training steps, by all threads of all ranks
    evaluated: int | None = None  # the step of the last evaluation
    evaluated_tokens: int = 0  # the tokens generated up to that evaluation
    best_step: int | None = None  # on the validation split
    best_accuracy: float = -1.0  # or the mean reward, in a run without an accuracy
    kept_step: int | None = None  # a checkpoint that was the best on other problems, and is kept
    edited: list[str] = field(default_factory=list)  # files that changed before a resume, for the next step's line
    data_changed_at: int = -1  # evaluations up to this step were on other problems
    updates: dict[str, int] = field(default_factory=dict)  # optimiser steps with an advantage, by adapter
    idle_steps: int = 0  # the latest steps in a row that had no advantage
    idle_counts: dict[str, int] = field(default_factory=dict)  # how the replies of those steps were graded
    bad_updates: int = 0  # the latest updates in a row whose gradient was not finite
    no_verdicts: list[str] = field(default_factory=list)  # reward functions that gave more than 0 and 1, so no accuracy
    read_rewards: bool = False  # whether the critic has read a reward's text, which it gets in training only

    def planned_steps_done(self, config: Config) -> int:
        """Return how many of `config.steps` are done.

        Under --epochs this counts the problems drawn, in units of --problems, since one step may draw more than that.
        """
        return min([self.drawn, *self.reserved]) // config.problems if config.epochs else self.step

    def is_over(self, config: Config) -> bool:
        """Return whether training has reached its steps, its token budget or its patience."""
        spent = config.token_budget is not None and self.generated_tokens >= config.token_budget
        return spent or self.planned_steps_done(config) >= config.steps or self.idle_steps >= config.patience

    def spent(self) -> dict[str, float]:
        """What training has cost so far, under the logs' names."""
        times = {"train_time": self.seconds, "processor_time": self.processor_seconds}
        tokens = {"generated_tokens": self.generated_tokens, "critic_endpoint_tokens": self.critic_endpoint_tokens}
        return {name: count for name, count in tokens.items() if count is not None} | times


class Damaged(UserError):
    """A checkpoint's file is missing, cut short or not what was written."""


def read_as(kind: type[T], stored: Any, path: Path) -> T:
    try:
        return TypeAdapter(kind).validate_python(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"cannot read {path}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


@contextmanager
def as_damage() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise Damaged(str(error)) from None


def read_state(checkpoint: Path) -> dict[str, Any]:
    with as_damage():
        stored = read_json(checkpoint / "state.json")
    if (version := stored.pop("format", None)) != FORMAT:
        raise UserError(f"the checkpoint {checkpoint} has format {version}; this binac-fast reads format {FORMAT}")
    return stored


def read_progress(checkpoint: Path) -> tuple[Progress, dict[str, Any]]:
    """Return a checkpoint's progress and its settings."""
    state, path = read_state(checkpoint), checkpoint / "state.json"
    return read_as(Progress, state.get("progress"), path), read_as(dict, state.get("config"), path)


def checkpoints(run: Path) -> dict[int, Path]:
    """Return a run's checkpoint folders by step, oldest first."""
    paths = (run / "checkpoints").glob("step-*")
    return dict(sorted((int(path.name[5:]), path) for path in paths if path.name[5:].isdecimal()))
