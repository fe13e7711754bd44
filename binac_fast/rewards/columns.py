"""Reading the keywords of TRL's convention."""

from collections.abc import Sequence
from typing import Any

from binac_fast.errors import UserError
from binac_fast.model.reply import after_thought
from binac_fast.problem import Messages

Texts = Sequence[str | Messages]


def last_text(turns: str | Messages) -> str:
    text = turns if isinstance(turns, str) else turns[-1].get("content")
    return "" if text is None else text


def question_of(prompt: str | Messages) -> str:
    """Return the last user turn. It need not be the prompt's last turn, which may be a tool's or a prefill."""
    return last_text(prompt if isinstance(prompt, str) else [t for t in prompt if t["role"] == "user"] or prompt)


def final_text(completion: str | Messages) -> str:
    """Return the reply without its thought, which never counts as an answer. It is "" if the thought never ends."""
    return after_thought(last_text(completion)) or ""


def ends_in_thought(text: str) -> bool:
    return after_thought(text) is None


def rows(completions: Texts, **columns: Sequence[Any] | None) -> list[tuple[Any, ...]]:
    """One (final text, value of each column) per completion. A column of None is None in every row."""
    for name, column in {"completions": completions, **columns}.items():
        if column is not None and (isinstance(column, str) or not hasattr(column, "__len__")):
            raise UserError(f"`{name}` must be a list with one entry per completion, not {type(column).__name__}")
        if column is not None and len(column) != len(completions):
            raise UserError(f"`{name}` has {len(column)} entries for {len(completions)} completions")
    filled = ([None] * len(completions) if column is None else column for column in columns.values())
    return list(zip(map(final_text, completions), *filled, strict=True))
