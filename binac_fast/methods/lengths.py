"""Bounds on the tokens of a filled template."""

from binac_fast.config import Length
from binac_fast.config.templates import FIELD

RETOKENISING = 8  # a sampled text may have this many more tokens when it is encoded again


def filled_length(template: str, length: Length, **tokens: int) -> int:
    """A bound on the filled template's tokens, from a bound for each field. A field's two ends may add one each."""
    return length(template) + sum(tokens[name] + 2 for name in FIELD.findall(template) if name in tokens)


def turn_overhead(length: Length) -> int:
    """The template's tokens for one more assistant turn and user turn."""
    user, assistant = {"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}
    return length([user, assistant, user]) - length([user])
