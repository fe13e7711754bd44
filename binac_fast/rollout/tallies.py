"""What rollouts count while they run."""

from dataclasses import dataclass
from typing import Self


@dataclass
class _Tally:
    """Numbers that add and subtract field by field."""

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __sub__(self, other: Self) -> Self:
        return type(self)(**{name: value - getattr(other, name) for name, value in vars(self).items()})


@dataclass
class Spent(_Tally):
    """The work of a stream since it was made."""

    passes: int = 0  # decode passes in this process
    rows: int = 0  # live rows, summed over those passes
    replies: int = 0  # finished replies
    waited: float = 0.0  # seconds in which nothing could be decoded because a job was still running


@dataclass
class Counts(_Tally):
    """What the rollouts of one step, or of one part of an evaluation, asked of the model."""

    generated: int = 0  # reply tokens
    context: int = 0  # context tokens, counted in full for each reply
    prefilled: int = 0  # context tokens that had to be computed, because the KV cache lacked them
    shortened: int = 0  # texts that `RolloutContext.shorten` cut
    critic_endpoint: int = 0  # reply tokens of the critic at --critic-url, which `generated` does not count
    reward_notes: int = 0  # diagnostics that hold a reward's text, which the method will lack outside training
