"""Multiple choice in the layouts of MMLU, MMLU-Pro, ARC and spreadsheets. ARC-Challenge by default."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from string import ascii_uppercase as LETTERS
from typing import Any, ClassVar

from binac_fast.data import RowError
from binac_fast.data.columns import Role
from binac_fast.data.fields import PROMPT, Fields
from binac_fast.data.split import Entry, wording
from binac_fast.data.values import as_list, as_text, is_empty, structured
from binac_fast.problem import Problem
from binac_fast.rewards import choice_reward
from binac_fast.tasks.tables import Parser, TableTask

LETTER, FROM_0, FROM_1, TEXT = "a letter or label", "an index from 0", "a position from 1", "a choice's text"
_OPTION_ROLES = {
    c: Role((c, f"option_{c}", f"option{c}", f"choice_{c}", f"choice{c}"), required=False) for c in "abcdefghij"
}


class Choice(TableTask):
    roles: ClassVar = {
        "prompt": PROMPT,
        "choices": Role(("choices", "options"), required=False),
        "answer": Role(("answer", "answerkey", "answer_key", "correct_answer", "correct"), ("answer_index", "label")),
        **_OPTION_ROLES,
    }
    train_source = "allenai/ai2_arc:ARC-Challenge:train"
    eval_source = "allenai/ai2_arc:ARC-Challenge:test"
    reward = staticmethod(choice_reward)

    def pose(self, question: str) -> Problem:
        return Problem(f'{question}\n\nThink it through, then end with "Answer: " and the letter of your choice.')

    def lettered(self, question: str, choices: Sequence[str], correct: int | None) -> Problem:
        """Pose a question with its choices as A, B and so on. `correct` is the index of the right one, if known."""
        lines = "\n".join(f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False))
        columns = {} if correct is None else {"answer": LETTERS[correct]}
        return Problem(self.pose(f"{question}\n\n{lines}").prompt, columns)

    def parser(self, records: Sequence[Fields]) -> Parser:
        return partial(self._entry, reading=_reading(records) if "answer" in records[0] else None)

    def _entry(self, fields: Fields, reading: str | None) -> Entry:
        question = as_text(fields["prompt"], "question")
        choices, _ = _choices(fields)
        correct = None
        if reading and (correct := _readings(fields).get(reading)) is None:
            raise RowError(f"the answer {fields['answer']!r:.40} picks none of the {len(choices)} choices as {reading}")
        # The choices are part of the key, since "Which statement is true?" heads many different problems.
        return Entry(self.lettered(question, choices, correct), wording(question, *sorted(choices, key=str.casefold)))


def _reading(records: Sequence[Fields]) -> str:
    """Find how the table writes its answers. In one row, 2 may be the second choice, the third, or a choice's text."""
    picks: dict[str, dict[int, int]] = {LETTER: {}, FROM_0: {}, FROM_1: {}, TEXT: {}}  # reading -> row -> choice
    for number, fields in enumerate(records):
        with suppress(RowError):  # the row is named when it is parsed
            for reading, pick in _readings(fields).items():
                picks[reading][number] = pick
    most = max(len(rows) for rows in picks.values())
    best, *rivals = (reading for reading, rows in picks.items() if len(rows) == most)
    if best == FROM_0 and all("choices" in fields and isinstance(fields["answer"], int) for fields in records):
        rivals = [reading for reading in rivals if reading != FROM_1]  # MMLU's layout
    for rival in rivals:
        if best != LETTER and picks[rival] != picks[best]:
            raise RowError(f"each answer could be {best} or {rival}; write the answers as letters")
    return best


def _readings(fields: Fields) -> dict[str, int]:
    """For each way to read the row's answer that fits, return the index of the choice that it picks."""
    choices, labels = _choices(fields)
    answer = as_text(fields["answer"], "answer")
    number = answer.removesuffix(".0")
    spellings = {
        LETTER: (answer.strip("().").upper(), labels),
        FROM_0: (number, [str(i) for i in range(len(choices))]),
        FROM_1: (number, [str(i + 1) for i in range(len(choices))]),
        TEXT: (answer, choices),
    }
    return {reading: names.index(name) for reading, (name, names) in spellings.items() if names.count(name) == 1}


def _choices(fields: Fields) -> tuple[list[str], list[str]]:
    """Return the choices, and the labels by which the answer may name them."""
    found: Any = structured(fields["choices"]) if "choices" in fields else _option_columns(fields)
    labels: Any = None
    if isinstance(found, dict):  # ARC's {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
        given = {label: choice for label, choice in found.items() if choice is not None}
        found, labels = (given["text"], given.get("label")) if "text" in given else ([*given.values()], [*given])
    choices = [as_text(choice, "choice") for choice in as_list(found, "list of choices")]
    if not 2 <= len(choices) <= len(LETTERS):
        raise RowError(f"{len(choices)} choices, where 2 to {len(LETTERS)} are needed")
    if labels is None:
        return choices, list(LETTERS[: len(choices)])
    labels = [as_text(label, "label").upper() for label in as_list(labels, "list of labels")]
    if len(labels) != len(choices):
        raise RowError(f"{len(labels)} labels for {len(choices)} choices")
    return [choice for _, choice in sorted(zip(labels, choices, strict=True))], sorted(labels)


def _option_columns(fields: Fields) -> list[Any]:
    if "a" not in fields:
        raise RowError("no choices: give columns A, B, ... or a list named choices, or use --column choices=NAME")
    cells = [fields.get(role) for role in _OPTION_ROLES]
    while cells and is_empty(cells[-1]):
        cells.pop()
    return cells
