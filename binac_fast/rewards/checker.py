"""The user's `--checker`: a function of a prompt and a reply that returns the diagnostics."""

import asyncio
import inspect
from collections.abc import Awaitable, Sequence
from copy import deepcopy
from typing import Any

from binac_fast.config import Objects
from binac_fast.config.code import find_code, is_object, is_own, short_name
from binac_fast.errors import PartFailed, UserError, describe
from binac_fast.problem import Messages
from binac_fast.rewards.calling import finished

WITHOUT = "`--checker none` goes without one"


class Checker:
    """Calls the function on each reply, and checks what it returns. The calls of an async function overlap."""

    def __init__(self, name: str, objects: Objects) -> None:
        self.name = short_name(name)
        if not is_own(name):
            raise UserError(f"checker {name!r} is neither FILE.py:FUNC nor package.module:FUNC")
        if is_object(name) and ("checker", name) not in objects:
            raise UserError(
                f"this run's checker was the Python function {self.name}, which it cannot store: "
                f"give checker= again, or --checker FILE.py:FUNC; {WITHOUT}"
            )
        self._function = find_code(name, "checker", objects)
        if not callable(self._function) or isinstance(self._function, type):
            raise UserError(f"checker {self.name if is_object(name) else name} names no function")
        try:
            inspect.signature(self._function).bind("prompt", "reply")
        except TypeError as error:
            raise UserError(f"checker {self.name} must take a prompt and a reply, and nothing else: {error}") from None

    def __call__(self, prompts: Sequence[str | Messages], replies: Sequence[str]) -> list[str]:
        try:
            results = [self._function(deepcopy(prompt), reply) for prompt, reply in zip(prompts, replies, strict=True)]
            if any(map(inspect.isawaitable, results)):
                results = finished(_together(results))
        except (Exception, SystemExit) as error:
            raise PartFailed("checker", f"checker {self.name} raised {describe(error)}") from error
        for result in results:
            if not isinstance(result, str | None):
                shown = " ".join(repr(result).split())[:60]
                raise PartFailed("checker", f"checker {self.name} returned {shown}; expected a string or None")
        return [result or "" for result in results]


async def _together(results: Sequence[Awaitable[Any] | Any]) -> list[Any]:
    async def value(result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    return await asyncio.gather(*map(value, results))
