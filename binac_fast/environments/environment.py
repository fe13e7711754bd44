"""What a multi-turn task implements."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from dataclasses import dataclass

from binac_fast.problem import Messages, Problem


@dataclass(frozen=True)
class Outcome:
    observation: str = ""  # the next user turn; after the last action, only the critic's training reads it
    reward: float = 0.0
    done: bool = False
    success: bool | None = None  # read when done; if None, an episode succeeds when its rewards sum to 1 or more


class Environment(ABC):
    """A game. Each episode gets a new instance, made without arguments. All instances are called on one thread."""

    @classmethod
    def instructions(cls) -> str:
        """Return the text of a system turn to put before each problem."""
        return ""

    @classmethod
    def problems(cls) -> Iterable[Problem]:
        """Return the problems to play if --data is not given. They must be the same on every call."""
        return ()

    @abstractmethod
    def reset(self, problem: Problem) -> str | None:
        """Start an episode. A text that is returned is added to the problem's last turn."""

    @abstractmethod
    def step(self, action: str) -> Outcome | Generator[Messages, str, Outcome]:
        """Answer the actor's reply. `text = yield messages` asks the judge's model, while other episodes go on."""

    def close(self) -> None:  # noqa: B027
        """Release what the episode held. Called however it ended."""
