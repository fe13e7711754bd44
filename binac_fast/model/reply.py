"""The text of a reply, and the part of it that follows its thought."""

import re

Markers = tuple[str, str]  # what opens a thought, and what closes it
THINK = "<think>", "</think>"


class Reply(str):
    """A text that also knows what graders read in it, so that they are right behind a user's function too."""

    final: str | None  # it depends on the start that the context wrote, and on the model's markers


def as_reply(text: str, whole: str, markers: Markers | None) -> Reply:
    """`whole` is `text` with the start that the context wrote."""
    reply = Reply(text)
    reply.final = after_thought(whole, markers)
    return reply


def after_thought(text: str, markers: Markers | None = None) -> str | None:
    """None if the text ends inside a thought. A prompt may ask for <think> where the template has no markers."""
    if isinstance(text, Reply):
        return text.final
    start, end = markers or THINK
    _, closed, rest = text.rpartition(end)
    if re.search(rf"""(?<!["'`]){re.escape(start)}""", rest):  # in quotes it is only spoken of
        return None
    return re.sub(r"\A\s*\n", "", rest) if closed else rest  # the blank lines after a thought start no paragraph
