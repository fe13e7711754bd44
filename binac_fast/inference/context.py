"""What a method sees while it answers one caller."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from binac_fast.errors import PartFailed
from binac_fast.problem import Messages, Problem
from binac_fast.rewards.columns import question_of
from binac_fast.rewards.endpoint import Answer, Query
from binac_fast.rewards.score import Failure
from binac_fast.rollout import RolloutContext
from binac_fast.runs.origin import PromptType

R = TypeVar("R")


class SolveContext(RolloutContext):
    """Callers share only the batch: no caller waits for another to finish, or gets another's error."""

    def __init__(self, *arguments: Any, prompt_type: PromptType) -> None:
        super().__init__(*arguments)
        self._prompt_type = prompt_type

    async def call(self, function: Callable[..., R], *arguments: Any, urgent: bool = True) -> R:
        """Run the function by itself, without batching it with other callers' calls."""
        return (await super()._job(lambda _: [function(*arguments)], [None], True))[0]

    async def ask_judge(self, conversations: Sequence[Messages], *, urgent: bool = True) -> list[str | Failure]:
        self._grading.retry_endpoints()  # it may be back
        replies = await super().ask_judge(conversations)
        if self._grading.has_endpoint and (failures := [reply for reply in replies if isinstance(reply, Failure)]):
            raise PartFailed("judge", self._grading.outage or f"the judge failed: {failures[0].reason}")
        return replies

    async def _ask_critic(self, queries: Sequence[Query]) -> list[Answer]:
        self._grading.retry_endpoints()
        answers = await super()._ask_critic(queries)
        if failures := [answer.reply for answer in answers if isinstance(answer.reply, Failure)]:
            raise PartFailed("critic", self._grading.outage or failures[0].reason)
        return answers

    def _checked_prompt(self, problem: Problem) -> str | Messages:
        """Give the checker the type of prompt that it got in training, whichever type the caller sent."""
        prompt = problem.prompt
        if self._prompt_type == "string":
            return question_of(prompt)
        if self._prompt_type == "messages" and isinstance(prompt, str):
            return [{"role": "user", "content": prompt}]
        return prompt

    async def _slow_job(self, function: Any, items: Sequence[Any]) -> list[Any]:
        return await self._job(function, items, True)

    async def _job(self, function: Any, items: Sequence[Any], urgent: bool, kind: Any = None) -> list[Any]:
        """Run the job at once, since a server has no end of a step to wait for. If it fails, retry it alone."""
        try:
            return await super()._job(function, items, True, kind)
        except Exception:  # another caller's item may be the cause
            return await super()._job(function, items, True, object())
