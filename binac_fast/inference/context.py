"""What a method sees while it answers one caller."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from binac_fast.errors import UserError
from binac_fast.problem import Messages
from binac_fast.rewards.score import Failure
from binac_fast.rollout import RolloutContext

R = TypeVar("R")


class SolveContext(RolloutContext):
    """Callers share the batch, and nothing else: none waits for another's end or gets another's error."""

    async def call(self, function: Callable[..., R], *arguments: Any, urgent: bool = True) -> R:
        """Always urgent, as a server has no end of a step to wait for. A function of its own is merged with none."""
        return (await self._job(lambda _: [function(*arguments)], [None], True))[0]

    async def ask_judge(self, conversations: Sequence[Messages], *, urgent: bool = True) -> list[str | Failure]:
        self._grading.outage = ""  # it may be back
        replies = await super().ask_judge(conversations)
        if self._grading.has_endpoint and (failures := [reply for reply in replies if isinstance(reply, Failure)]):
            raise JudgeError(self._grading.outage or f"the judge failed: {failures[0].reason}")
        return replies


class JudgeError(UserError):
    """No fault of the prompt's."""
