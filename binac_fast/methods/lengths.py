"""Bounds on the tokens of a filled template."""

import re

from binac_fast.config import Length

FIELD = re.compile(r"\{(\w+)\}")
RETOKENISING = 8  # text can come to a few more tokens than it was sampled in


def filled_length(template: str, length: Length, **tokens: int) -> int:
    """A bound on the filled template's tokens, given one for each field. Each seam may cost two more."""
    return length(template) + sum(tokens[name] + 2 for name in FIELD.findall(template) if name in tokens)


def turn_overhead(length: Length) -> int:
    """The template's tokens for one more assistant turn and user turn."""
    user, assistant = {"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}
    return length([user, assistant, user]) - length([user])
