"""From a task's description of its rows to its training and evaluation problems."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from binac_fast.data import RowError, Table, read_table
from binac_fast.data.columns import Role, candidates
from binac_fast.data.fields import Fields, find_columns, read_fields, with_system_and_tools
from binac_fast.errors import UserError
from binac_fast.problem import Problem
from binac_fast.rewards.math_answers import find_answers, find_boxes
from binac_fast.tasks.split import Entry, disjoint_task, hold_out
from binac_fast.tasks.task import Task, TaskOptions

MAX_UNUSABLE = 0.1  # beyond this share, the rows are not what the task takes them for
_TOTALS = ("Total", "Totals", "TOTAL", "Total:", "Grand Total", "Subtotal")
# "\frac" with one backslash is valid JSON: a form feed, and then "rac".
_EATEN_BACKSLASH = re.compile(r"\f(?:rac|orall)|\x08[a-z]{2}|\t(?:(?:imes|heta|riangle)\b|ext\w*\{)|\r(?:ight|ho\b)")

Parser = Callable[[Fields], Entry]
Reader = Callable[[str, str], Table]  # of a source and its default split


class Unusable(RowError):
    """A flaw that published sets have too, so the row is dropped and counted where another would be refused."""


@dataclass(frozen=True)
class Layout:
    roles: Mapping[str, Role]
    parser: Callable[[Sequence[Fields]], Parser]  # sees all rows first, for what one row cannot tell
    train: str | None = None  # the default sources
    test: str | None = None


def load_layout(layout: Layout, options: TaskOptions, reward: Callable[..., Any], reader: Reader = read_table) -> Task:
    if unknown := [role for role in options.columns if role not in (*layout.roles, "system")]:
        raise UserError(f"--column {unknown[0]}=...: this task's roles are {', '.join(layout.roles)}, system")
    dropped: Counter[str] = Counter()
    task = disjoint_task(*_sets(layout, options, reader, dropped), options)
    if options.own_reward:  # the two sources may differ in columns, and a reward's keywords must not
        blank = dict.fromkeys(column for problem in task.train + task.test for column in problem.columns)
        train, test = ([replace(p, columns={**blank, **p.columns}) for p in side] for side in (task.train, task.test))
        task = replace(task, train=train, test=test)
    return replace(task, reward=reward, dropped={**dropped, **task.dropped})


def _sets(
    layout: Layout, options: TaskOptions, reader: Reader, dropped: Counter[str]
) -> tuple[list[Entry], list[Entry]]:
    def read(given: str | None, default: str | None, split: str) -> list[Entry]:
        source = default if given is None else given
        if source is None:
            raise UserError("this task has no problems of its own; give --data FILE")
        return _entries(reader(source, split), layout, options if given else replace(options, columns={}), dropped)

    if options.eval_data is None and (options.data is not None or layout.test is None):
        return hold_out(read(options.data, layout.train, "train"))
    train = read(options.data, layout.train, "train") if options.training else []
    test = read(options.eval_data, layout.test, "test")
    return [e for e in train if e.split != "test"], [e for e in test if e.split != "train"]


def _entries(table: Table, layout: Layout, options: TaskOptions, dropped: Counter[str]) -> list[Entry]:
    columns = _columns(table, layout, options)
    records = read_fields(table, columns)
    if "answer" in layout.roles and "answer" not in columns and not options.own_reward:
        records = [{"answer": None} | fields for fields in records]  # a conversation may lack its reply
    try:
        parse = layout.parser(records)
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
                raise RowError(f"the prompt holds {lost[0]!r}: LaTeX that lost its backslash; in JSON, write it twice")
        except RowError as error:
            faults.append(f"{row.origin}: {error}")
            if table.editable and not isinstance(error, Unusable):
                raise UserError(faults[-1]) from None
            continue
        if options.own_reward:
            others = {column: value for column, value in row.values.items() if column != columns["prompt"]}
            problem = replace(problem, columns={**others, **problem.columns})
        entries.append(Entry(problem, entry.key, entry.split))
    if len(faults) > MAX_UNUSABLE * len(records):
        raise UserError(f"{faults[0]} ({len(faults)} of {len(records)} rows are unusable)")
    if faults:
        dropped[f"unusable (first: {faults[0]})"] += len(faults)
    read = {part.partition(".")[0] for column in columns.values() for part in (column, *column.split("+"))}
    unread = [repr(column) for column in table.columns if column.partition(".")[0] not in read]
    if unread and table.name not in (layout.train, layout.test):
        dropped[f"of the columns of {table.name}, which no prompt holds: {', '.join(unread):.300}"] = len(unread)
    if table.repeats:
        dropped[f"repeated rows of {table.name}, which is over the size limit with them"] += table.repeats
    return entries


def require_unanswered(problem: Problem) -> None:
    """A final assistant turn is the start of the reply, and must not be all of it."""
    if isinstance(problem.prompt, str) or problem.prompt[-1]["role"] != "assistant":
        return
    start = problem.prompt[-1]["content"]
    if find_boxes(start) or str(problem.columns.get("answer")) in find_answers(start):
        raise Unusable("the prompt ends in a reply that gives the answer away")


def _columns(table: Table, layout: Layout, options: TaskOptions) -> dict[str, str]:
    roles, chosen = dict(layout.roles), options.columns
    if options.own_reward:  # it picks its columns by their own names
        if "answer" in roles and "answer" not in chosen and len(candidates(table, roles["answer"])) != 1:
            del roles["answer"]
        if table.in_memory and "prompt" in table.columns:  # as in TRL, that is the whole prompt
            chosen = {"prompt": "prompt", "system": "", **chosen}
    return find_columns(table, roles, chosen)
