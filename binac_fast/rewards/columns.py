"""Reading the keywords of TRL's convention."""

import re
from collections.abc import Sequence
from typing import Any

from binac_fast.errors import UserError
from binac_fast.problem import Messages

Texts = Sequence[str | Messages]

_OPENING = re.compile(r"""(?<!["'`])<think>""")  # in quotes it is only spoken of


def last_text(turns: str | Messages) -> str:
    return turns if isinstance(turns, str) else turns[-1].get("content") or ""


def question_of(prompt: str | Messages) -> str:
    """The last user turn, which a tool's turn or the start of the reply may follow."""
    return last_text(prompt if isinstance(prompt, str) else [t for t in prompt if t["role"] == "user"] or prompt)


def final_text(completion: str | Messages) -> str:
    """A reply without its thinking, in which nothing counts as an answer. One that ends inside a thought has none."""
    text = last_text(completion)
    return "" if ends_in_thought(text) else text.rpartition("</think>")[2]


def ends_in_thought(text: str) -> bool:
    return bool(_OPENING.search(text.rpartition("</think>")[2]))


def rows(completions: Texts, **columns: Sequence[Any] | None) -> list[tuple[Any, ...]]:
    """One (final text, value of each column) per completion. A column of None is None in every row."""
    for name, column in {"completions": completions, **columns}.items():
        if column is not None and (isinstance(column, str) or not hasattr(column, "__len__")):
            raise UserError(f"`{name}` must be a list with one entry per completion, not {type(column).__name__}")
        if column is not None and len(column) != len(completions):
            raise UserError(f"`{name}` has {len(column)} entries for {len(completions)} completions")
    filled = ([None] * len(completions) if column is None else column for column in columns.values())
    return list(zip(map(final_text, completions), *filled, strict=True))
