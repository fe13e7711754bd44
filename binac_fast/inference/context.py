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
        """A function of its own is merged with no other call."""
        return (await super()._job(lambda _: [function(*arguments)], [None], True))[0]

    async def ask_judge(self, conversations: Sequence[Messages], *, urgent: bool = True) -> list[str | Failure]:
        self._grading.outage = ""  # it may be back
        replies = await super().ask_judge(conversations)
        if self._grading.has_endpoint and (failures := [reply for reply in replies if isinstance(reply, Failure)]):
            raise JudgeError(self._grading.outage or f"the judge failed: {failures[0].reason}")
        return replies

    async def _job(self, function: Any, items: Sequence[Any], urgent: bool, kind: Any = None) -> list[Any]:
        """Always urgent, as a server has no end of a step to wait for."""
        try:
            return await super()._job(function, items, True, kind)
        except Exception:  # another caller's item may be the cause
            return await super()._job(function, items, True, object())


class JudgeError(UserError):
    """No fault of the prompt's."""
