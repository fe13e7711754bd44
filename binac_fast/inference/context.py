"""What a method sees while it answers one caller."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from binac_fast.errors import UserError
from binac_fast.problem import Messages
from binac_fast.rewards.score import Failure
from binac_fast.rollout import RolloutContext

R = TypeVar("R")


class SolveContext(RolloutContext):
    """Callers share only the batch: no caller waits for another to finish, or gets another's error."""

    async def call(self, function: Callable[..., R], *arguments: Any, urgent: bool = True) -> R:
        """Run the function by itself, without batching it with other callers' calls."""
        return (await super()._job(lambda _: [function(*arguments)], [None], True))[0]

    async def ask_judge(self, conversations: Sequence[Messages], *, urgent: bool = True) -> list[str | Failure]:
        self._grading.retry_judge()  # it may be back
        replies = await super().ask_judge(conversations)
        if self._grading.has_endpoint and (failures := [reply for reply in replies if isinstance(reply, Failure)]):
            raise JudgeError(self._grading.outage or f"the judge failed: {failures[0].reason}")
        return replies

    async def _job(self, function: Any, items: Sequence[Any], urgent: bool, kind: Any = None) -> list[Any]:
        """Run the job at once, since a server has no end of a step to wait for. If it fails, retry it alone."""
        try:
            return await super()._job(function, items, True, kind)
        except Exception:  # another caller's item may be the cause
            return await super()._job(function, items, True, object())


class JudgeError(UserError):
    """The judge failed. The endpoint reports this as its own error, and not as a bad request."""
