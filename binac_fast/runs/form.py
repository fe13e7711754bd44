"""The turns around the question in a run's prompts, so that `binac solve` can ask in the same form."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from binac_fast.problem import Messages, Problem
from binac_fast.tasks import pose


@dataclass(frozen=True)
class PromptForm:
    before: Messages = field(default_factory=list)  # a system turn, and any worked examples
    after: Messages = field(default_factory=list)  # the start of the reply
    tools: list[dict[str, Any]] = field(default_factory=list)
    code: bool = False  # whether the prompts have the code task's wording, as those of a file with tests do
    unanimous: bool = False  # whether all problems have these parts; earlier versions did not check

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> "PromptForm":
        """Find the parts that all the problems share. A part that only some of them have may be private."""
        form = None
        for problem in problems:
            turns = [] if isinstance(problem.prompt, str) else problem.prompt
            after = turns[-1:] if turns and turns[-1]["role"] == "assistant" else []
            own = cls(turns[: -1 - len(after)], after, [*map(dict, problem.tools)])
            form = (form or replace(own, code=asks_for_code(problem.messages))).shared_with(own)
        return replace(form or cls(), unanimous=True)

    def shared_with(self, other: "PromptForm") -> "PromptForm":
        pairs = takewhile(lambda pair: pair[0] == pair[1], zip(self.before, other.before, strict=False))
        before = [turn for turn, _ in pairs]
        while before and before != self.before and before[-1]["role"] == "user":  # an example needs its reply
            before.pop()
        after, tools = self.after * (self.after == other.after), self.tools * (self.tools == other.tools)
        return PromptForm(before, after, tools, self.code)

    def around(self, problem: Problem) -> Problem:
        """Put these turns around a bare question. A problem that has turns of its own is returned as it is."""
        if not (self.before or self.after or self.tools) or problem.examples or not isinstance(problem.prompt, str):
            return problem
        return replace(problem, prompt=[*self.before, *problem.messages, *self.after], tools=self.tools)


def asks_for_code(turns: Messages) -> bool:
    return str(turns[-1]["content"]).endswith(str(pose("mbpp", "").prompt))
