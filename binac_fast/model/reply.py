"""The text of a reply, and the part of it that follows its thought."""

import re

Markers = tuple[str, str]  # what opens a thought, and what closes it
THINK = "<think>", "</think>"


class Reply(str):
    """A reply's text that carries its final answer, so that graders find it even when a user's function calls them."""

    final: str | None  # what follows the thought, or None if the reply ends inside one


def as_reply(text: str, whole: str, markers: Markers | None) -> Reply:
    """Return `text` with its final answer attached. That is read from `whole`, which includes any prefilled start."""
    reply = Reply(text)
    reply.final = after_thought(whole, markers)
    return reply


def after_thought(text: str, markers: Markers | None = None) -> str | None:
    """Return what follows the last thought, or None if the text ends inside one. The default markers are <think>'s."""
    if isinstance(text, Reply):
        return text.final
    start, end = markers or THINK
    _, closed, rest = text.rpartition(end)
    if re.search(rf"""(?<!["'`]){re.escape(start)}""", rest):  # in quotes it is only spoken of
        return None
    return re.sub(r"\A\s*\n", "", rest) if closed else rest  # the blank lines after a thought start no paragraph
