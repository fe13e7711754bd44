"""What stood round the question in a run's training prompts, so that `binac solve` can ask in the same form."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from binac_fast.problem import Messages, Problem
from binac_fast.tasks import pose

MOST_PROBLEMS = 2000  # that are looked at


@dataclass(frozen=True)
class PromptForm:
    before: Messages = field(default_factory=list)  # a system turn, and any worked examples
    after: Messages = field(default_factory=list)  # the start of the reply
    tools: list[dict[str, Any]] = field(default_factory=list)
    code: bool = False  # whether they were posed as the code task's, as a custom file's are if it has tests

    @classmethod
    def of(cls, problems: Sequence[Problem]) -> "PromptForm":
        """The parts that most of the problems share, and in any case the commonest system turn."""
        problems = problems[:: len(problems) // MOST_PROBLEMS + 1]
        prompts = [[] if isinstance(problem.prompt, str) else problem.prompt for problem in problems]
        ends = [turns[-1:] if turns and turns[-1]["role"] == "assistant" else [] for turns in prompts]
        before = _commonest((turns[: -1 - len(end)] for turns, end in zip(prompts, ends, strict=True)), 0.5)
        system = _commonest(map(_system_turn, prompts), 0.0)
        tools = _commonest((list(p.tools) for p in problems), 0.5)
        code = any("test_setup_code" in p.columns and _asks_for_code(p.messages) for p in problems[:1])
        return cls(before or system, _commonest(ends, 0.5), tools, code)

    @classmethod
    def logged_in(cls, run: Path) -> "PromptForm":
        """For a run that stored none: the system turn of its first logged reply."""
        try:
            with (run / "samples.jsonl").open("rb") as samples:
                messages = json.loads(samples.readline())["messages"]
            return cls(_system_turn(messages), code=_asks_for_code(messages))
        except (OSError, ValueError, LookupError, TypeError):
            return cls()

    def around(self, problem: Problem) -> Problem:
        """A problem that has turns of its own is in its task's form already."""
        if not (self.before or self.after or self.tools) or problem.examples or not isinstance(problem.prompt, str):
            return problem
        return replace(problem, prompt=[*self.before, *problem.messages, *self.after], tools=self.tools)


def _asks_for_code(turns: Messages) -> bool:
    return str(turns[-1]["content"]).endswith(str(pose("mbpp", "").prompt))


def _system_turn(turns: Messages) -> Messages:
    return [turn for turn in turns[:1] if turn["role"] == "system"]


def _commonest(values: Iterable[list[Any]], least_share: float) -> list[Any]:
    counts = Counter(map(json.dumps, values))
    return next((json.loads(text) for text, n in counts.most_common(1) if n > least_share * counts.total()), [])
