"""What a multi-turn task implements."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from dataclasses import dataclass

from binac_fast.problem import Messages, Problem


@dataclass(frozen=True)
class Outcome:
    observation: str = ""  # the next user turn; after the last action, only the critic's target is written from it
    reward: float = 0.0
    done: bool = False
    success: bool | None = None  # read when done; None: the episode's rewards sum to 1 or more


class Environment(ABC):
    """An instance is made, without arguments, for each episode. All are called on one thread, one at a time."""

    @classmethod
    def instructions(cls) -> str:
        """A system turn to put before each problem."""
        return ""

    @classmethod
    def problems(cls) -> Iterable[Problem]:
        """The problems, where no --data gives them. They must be the same on every call."""
        return ()

    @abstractmethod
    def reset(self, problem: Problem) -> str | None:
        """Start an episode. A text that is returned is added to the problem's last turn."""

    @abstractmethod
    def step(self, action: str) -> Outcome | Generator[Messages, str, Outcome]:
        """Answer the actor's reply. `text = yield messages` asks the judge's model, while other episodes go on."""

    def close(self) -> None:  # noqa: B027
        """Release what the episode held. Called however it ended."""
