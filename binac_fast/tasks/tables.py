"""The base class of the tasks whose problems are the rows of a table."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from binac_fast.data import RowError, Table, read_table
from binac_fast.data.columns import Role, candidates, chosen_columns
from binac_fast.data.fields import Fields, find_columns, read_fields, with_system_and_tools
from binac_fast.data.split import Entry, Split, disjoint_split, hold_out
from binac_fast.data.table import Unusable
from binac_fast.errors import UserError
from binac_fast.problem import Problem
from binac_fast.rewards.math.answers import find_answers, find_boxes
from binac_fast.tasks.base import DataTask

MAX_UNUSABLE = 0.1  # beyond this share, the rows are not what the task takes them for
_TOTALS = ("Total", "Totals", "TOTAL", "Total:", "Grand Total", "Subtotal")
# "\frac" with one backslash is valid JSON: a form feed, and then "rac".
_EATEN_BACKSLASH = re.compile(r"\f(?:rac|orall)|\x08[a-z]{2}|\t(?:(?:imes|heta|riangle)\b|ext\w*\{)|\r(?:ight|ho\b)")

Parser = Callable[[Fields], Entry]


class TableTask(DataTask):
    """A subclass names the `roles` of its columns, and its `parser` makes a problem of each row."""

    roles: ClassVar[Mapping[str, Role]]
    train_source: ClassVar[str | None] = None  # read where --data is not given
    eval_source: ClassVar[str | None] = None  # read where neither --data nor --eval-data is given

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._tables: dict[tuple[str, str], Table] = {}

    @abstractmethod
    def parser(self, records: Sequence[Fields]) -> Parser:
        """Return the function that parses one row. All rows are given, since one alone may not show their format."""

    def read_table(self, source: str, split: str) -> Table:
        """Read a source, or return it from an earlier call."""
        if (source, split) not in self._tables:
            self._tables[source, split] = read_table(source, split, self.config.objects)
        return self._tables[source, split]

    def split_problems(self, training: bool) -> Split:
        if unknown := [role for role in chosen_columns(self.config) if role not in (*self.roles, "system")]:
            raise UserError(f"--column {unknown[0]}=...: this task's roles are {', '.join(self.roles)}, system")
        dropped: Counter[str] = Counter()
        split = disjoint_split(*self._sets(training, dropped), training, self.config.eval_size)
        self._tables.clear()  # the run keeps this object, through its bound methods
        train, test = split.train, split.test
        if self.config.reward:  # the two sources may differ in columns, but a reward function needs the same keywords
            blank = dict.fromkeys(column for problem in train + test for column in problem.columns)
            train, test = ([replace(p, columns={**blank, **p.columns}) for p in side] for side in (train, test))
        return Split(train, test, {**dropped, **split.dropped}, split.held_out)

    def _sets(self, training: bool, dropped: Counter[str]) -> tuple[list[Entry], list[Entry]]:
        def read(given: str | None, default: str | None, split: str) -> list[Entry]:
            source = default if given is None else given
            if source is None:
                raise UserError("this task has no problems of its own; give --data FILE")
            table = self.read_table(source, split)
            chosen = chosen_columns(self.config) if given else {}  # --column describes the user's data alone
            return self._entries(table, self._columns(table, chosen), dropped)

        data, eval_data = self.config.data, self.config.eval_data
        if eval_data is None and (data is not None or self.eval_source is None):
            return hold_out(read(data, self.train_source, "train"))
        train = read(data, self.train_source, "train") if training else []
        test = read(eval_data, self.eval_source, "test")
        return [e for e in train if e.split != "test"], [e for e in test if e.split != "train"]

    def _columns(self, table: Table, chosen: Mapping[str, str]) -> dict[str, str]:
        roles = dict(self.roles)
        if self.config.reward:  # a user's reward takes columns by their own names, so it needs no answer column
            if "answer" in roles and "answer" not in chosen and len(candidates(table, roles["answer"])) != 1:
                del roles["answer"]
            if table.in_memory and "prompt" in table.columns:  # as in TRL, that column is the whole prompt
                chosen = {"prompt": "prompt", "system": "", **chosen}
        return find_columns(table, roles, chosen)

    def _entries(self, table: Table, columns: Mapping[str, str], dropped: Counter[str]) -> list[Entry]:
        """Parse the table's rows, and count in `dropped` what is left out."""
        records = read_fields(table, columns)
        if "answer" in self.roles and "answer" not in columns and not self.config.reward:
            records = [{"answer": None} | fields for fields in records]  # a conversation may lack its reply
        try:
            parse = self.parser(records)
        except RowError as error:
            raise UserError(f"{table.name}: {error}") from None
        entries, faults = [], []
        for row, fields in zip(table.rows, records, strict=True):
            try:
                if fields["prompt"] in _TOTALS:
                    raise RowError("this looks like a spreadsheet's row of totals, not a problem; remove it")
                entry = parse(fields)
                require_unanswered(entry.problem)
                problem = with_system_and_tools(entry.problem, fields)
                if lost := _EATEN_BACKSLASH.search("".join(turn["content"] for turn in problem.messages)):
                    raise RowError(
                        f"the prompt holds {lost[0]!r}: LaTeX that lost its backslash; in JSON, write it twice"
                    )
            except RowError as error:
                faults.append(f"{row.origin}: {error}")
                if table.editable and not isinstance(error, Unusable):
                    raise UserError(faults[-1]) from None
                continue
            if self.config.reward:
                others = {column: value for column, value in row.values.items() if column != columns["prompt"]}
                problem = replace(problem, columns={**others, **problem.columns})
            entries.append(Entry(problem, entry.key, entry.split))
        if len(faults) > MAX_UNUSABLE * len(records):
            raise UserError(f"{faults[0]} ({len(faults)} of {len(records)} rows are unusable)")
        if faults:
            dropped[f"unusable (first: {faults[0]})"] += len(faults)
        if (unread := _unread(table, columns)) and table.name not in (self.train_source, self.eval_source):
            dropped[f"of the columns of {table.name}, which no prompt holds: {', '.join(unread):.300}"] = len(unread)
        if table.repeats:
            dropped[f"repeated rows of {table.name}, which is over the size limit with them"] += table.repeats
        return entries


def require_unanswered(problem: Problem) -> None:
    """Refuse a prompt whose final assistant turn, which starts the reply, already holds the answer."""
    if isinstance(problem.prompt, str) or problem.prompt[-1]["role"] != "assistant":
        return
    start = problem.prompt[-1]["content"]
    if find_boxes(start) or str(problem.columns.get("answer")) in find_answers(start):
        raise Unusable("the prompt ends in a reply that gives the answer away")


def _unread(table: Table, columns: Mapping[str, str]) -> list[str]:
    """Return the quoted names of the table's columns that play no role."""
    read = {part.partition(".")[0] for column in columns.values() for part in (column, *column.split("+"))}
    return [repr(column) for column in table.columns if column.partition(".")[0] not in read]
