"""The rows of `binac solve --input`, as problems."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from binac_fast.data import RowError, Table
from binac_fast.data.columns import candidates, find_column
from binac_fast.data.fields import PROMPT, TOOLS, Fields, find_columns, read_fields, with_system_and_tools
from binac_fast.data.prompts import as_prompt
from binac_fast.data.table import Row
from binac_fast.errors import UserError
from binac_fast.inference.posing import Poser
from binac_fast.problem import Problem
from binac_fast.tasks.choice import Choice
from binac_fast.tasks.gpqa import Gpqa
from binac_fast.tasks.mbpp import Mbpp
from binac_fast.tasks.tables import TableTask, require_unanswered

# These tasks make a prompt of several columns. A file that has one of the roles is read as their data is.
LAYOUTS: dict[str, list[tuple[type[TableTask], tuple[str, ...]]]] = {
    "choice": [(Choice, ("choices", "a"))],
    "gpqa": [(Gpqa, ("incorrect1",)), (Choice, ("choices", "a"))],
    "mbpp": [(Mbpp, ("tests", "entry_point"))],
}


def pose_rows(table: Table, poser: Poser, chosen: Mapping[str, str]) -> list[Problem]:
    """`chosen` names the column for a role. No answer is read."""
    layout = _layout(table, poser.task, chosen)
    roles = {role: usual for role, usual in layout.roles.items() if role != "answer"} if layout else {"prompt": PROMPT}
    if poser.env:  # as in training, the other columns are the environment's
        chosen = {"prompt": str(find_column(table, "prompt", PROMPT, chosen.get("prompt"))), "system": ""}
    columns = find_columns(table, roles | {"tools": TOOLS}, chosen)
    records = read_fields(table, columns)
    with naming(table.name):
        parse = layout(poser.config).parser(records) if layout else None

    def pose(row: Row, fields: Fields) -> Problem:
        if parse:
            return poser.surround(with_system_and_tools(parse(fields).problem, fields))
        own = with_system_and_tools(Problem(as_prompt(fields["prompt"], poser.raw)), fields)
        require_unanswered(own)
        others = {name: value for name, value in row.values.items() if name != columns["prompt"]}
        problem = poser.pose(own.prompt, others)
        return replace(problem, tools=own.tools) if own.tools else problem

    problems = []
    for row, fields in zip(table.rows, records, strict=True):
        with naming(row.origin):
            problems.append(pose(row, fields))
    return problems


@contextmanager
def naming(origin: str) -> Iterator[None]:
    try:
        yield
    except (RowError, UserError) as error:
        raise UserError(f"{origin}: {error}") from None


def _layout(table: Table, task: str, chosen: Mapping[str, str]) -> type[TableTask] | None:
    for layout, marks in LAYOUTS.get(task, ()):
        if any(role in chosen or candidates(table, layout.roles[role]) for role in marks):
            return layout
    return None
