"""What stood round the question in a run's training prompts, so that `binac solve` can ask in the same form."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from binac_fast.problem import Messages, Problem

MOST_PROBLEMS = 2000  # that are looked at


@dataclass(frozen=True)
class PromptForm:
    before: Messages = field(default_factory=list)  # a system turn, and any worked examples
    after: Messages = field(default_factory=list)  # the start of the reply
    tools: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, problems: Sequence[Problem]) -> "PromptForm":
        """The parts that most of the problems share, and in any case the commonest system turn."""
        problems = problems[:: len(problems) // MOST_PROBLEMS + 1]
        prompts = [[] if isinstance(problem.prompt, str) else problem.prompt for problem in problems]
        ends = [turns[-1:] if turns and turns[-1]["role"] == "assistant" else [] for turns in prompts]
        before = _commonest((turns[: -1 - len(end)] for turns, end in zip(prompts, ends, strict=True)), 0.5)
        system = _commonest(map(_system_turn, prompts), 0.0)
        return cls(before or system, _commonest(ends, 0.5), _commonest((list(p.tools) for p in problems), 0.5))

    @classmethod
    def logged_in(cls, run: Path) -> "PromptForm":
        """For a run that stored none: the system turn of its first logged reply."""
        try:
            with (run / "samples.jsonl").open("rb") as samples:
                return cls(_system_turn(json.loads(samples.readline())["messages"]))
        except (OSError, ValueError, LookupError, TypeError):
            return cls()

    def around(self, problem: Problem) -> Problem:
        """A problem that has turns of its own is in its task's form already."""
        if self == PromptForm() or problem.examples or not isinstance(problem.prompt, str):
            return problem
        return replace(problem, prompt=[*self.before, *problem.messages, *self.after], tools=self.tools)


def _system_turn(turns: Messages) -> Messages:
    return [turn for turn in turns[:1] if turn["role"] == "system"]


def _commonest(values: Iterable[list[Any]], least_share: float) -> list[Any]:
    counts = Counter(map(json.dumps, values))
    return next((json.loads(text) for text, n in counts.most_common(1) if n > least_share * counts.total()), [])
