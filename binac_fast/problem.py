"""What tasks, rewards and methods hand to each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# Turns as transformers takes them. So that a conversation is one value, the first turn may carry the template's
# `tools`, and the last a `prefill`: the start of the reply to it. A first turn whose content equals its `raw` is
# fed as it is, with no template round it; a method that rewords it thereby makes it an ordinary turn.
Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Problem:
    prompt: str | Messages  # a string is one user turn; a final assistant turn is the start of the reply
    columns: Mapping[str, Any] = field(default_factory=dict)  # keywords for the reward; no model ever reads them
    environment: type | None = None  # the `Environment` in which it is played; None: one reply, which is graded
    examples: Sequence[dict[str, str]] = ()  # worked turns that the model reads first; no reward ever does
    tools: Sequence[Mapping[str, Any]] = ()  # JSON schemas, for the chat template
    raw: bool = False  # a string prompt is the model's whole context, and goes through no chat template

    @property
    def messages(self) -> Messages:
        """The conversation to reply to. It never ends in an assistant turn, so a method can extend it."""
        own = self.prompt
        if isinstance(own, str):
            own = [{"role": "user", "content": own} | ({"raw": own} if self.raw else {})]
        messages = [*self.examples, *own]
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages[-2:] = [{**messages[-2], "prefill": messages[-1]["content"]}]
        if self.tools:
            messages[0] = {**messages[0], "tools": list(self.tools)}
        return messages


@dataclass(frozen=True)
class Grade:
    reward: float | None  # None: no function applied or the grader failed, so the reply is not trained on
    correct: bool | None = None  # what accuracy counts; None: not known
    parsed: bool = True  # False: the reply holds no answer that the grader could find
    error: str = ""  # why a grader failed or timed out
    feedback: str = ""  # a reward function's own words, which may reveal the verdict
    verdict: str = ""  # a built-in grader's words, which do
    scores: Mapping[str, float] = field(default_factory=dict)  # of each function that applied, by its name
    no_verdict: str = ""  # the function that accuracy follows, if it gives numbers that do not say which reply is right
