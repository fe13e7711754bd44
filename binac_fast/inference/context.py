"""What a method sees while it answers one caller."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from binac_fast.errors import UserError
from binac_fast.problem import Messages
from binac_fast.rewards.score import Failure
from binac_fast.rollout import RolloutContext
from binac_fast.rollout.jobs import Lane
from binac_fast.trainer.assembly import Assembly
from binac_fast.types import Completion, SamplingParams

R = TypeVar("R")


class SolveContext(RolloutContext):
    """Callers share the batch, and nothing else: none waits for another's end or gets another's error."""

    def __init__(self, assembly: Assembly, lane: Lane, truncation: dict[str, Any]) -> None:
        """`truncation` holds the caller's top_p and top_k."""
        super().__init__(assembly.stream, lane, assembly.grading, assembly.world, assembly.engine.adapters, "solve", 0)
        self._truncation = truncation

    async def generate(
        self, messages: Messages, adapter: str | None, params: SamplingParams, n: int = 1, **options: Any
    ) -> list[Completion]:
        return await super().generate(messages, adapter, replace(params, **self._truncation), n, **options)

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
