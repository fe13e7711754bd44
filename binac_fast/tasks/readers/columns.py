"""Which of a table's columns plays which role."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from binac_fast.errors import UserError
from binac_fast.tasks.readers.table import Row, Table
from binac_fast.tasks.readers.values import structured


@dataclass(frozen=True)
class Role:
    names: tuple[str, ...]  # the usual ones; two of them in one table are ambiguous
    fallbacks: tuple[str, ...] = ()  # looked for only when none of `names` is there
    required: bool = True
    nested: str | None = None  # a key inside a column's objects, as a last resort


def find_column(table: Table, role: str, usual: Role, chosen: str | None) -> str | None:
    """The column for `role`. `chosen` is the user's --column: a name, or alternatives with commas between."""
    if chosen is not None:
        return _chosen_column(table, role, chosen)
    found = candidates(table, usual)
    if table.in_memory and role in found:  # `Dataset.map` adds a prompt, and leaves the question that it was made from
        return role
    if len(found) > 1:
        raise UserError(f"{table.name}: {_list(found)} could each be the {role}; choose with --column {role}=NAME")
    if not found and usual.nested and cell(table.rows[0], usual.nested) is not None:
        return usual.nested
    if not found and usual.required:
        raise UserError(
            f"{table.name} has no {role} column (such as {', '.join(usual.names[:3])}); "
            f"its columns are {_list(table.columns)}; name one with --column {role}=NAME"
        )
    return found[0] if found else None


def candidates(table: Table, usual: Role) -> list[str]:
    for names in (usual.names, usual.fallbacks):
        if found := [column for column in table.columns if _plain(column) in names]:
            return found
    return []


def cell(row: Row, column: str) -> Any:
    """The row's value, or None. Dots reach into objects, as in reward_model.ground_truth."""
    if column in row.values:
        return row.values[column]
    value: Any = row.values
    for key in column.split("."):
        value = structured(value)
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _chosen_column(table: Table, role: str, chosen: str) -> str:
    for name in (chosen, *chosen.split(",")):
        if name in table.columns or any(cell(row, name) is not None for row in table.rows):
            return name
        if len(alike := candidates(table, Role((_plain(name),)))) == 1:
            return alike[0]
    raise UserError(f"--column {role}={chosen}: {table.name} has no such column, only {_list(table.columns)}")


def _plain(column: str) -> str:
    return re.sub(r"[\s_-]+", "_", column.strip().lower())


def _list(columns: list[str]) -> str:
    return ", ".join(f"{column!r:.40}" for column in columns[:20]) + (", ..." if len(columns) > 20 else "")
