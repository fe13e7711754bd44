"""Finding the column that plays a role, such as the prompt or the answer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from binac_fast.config import Config
from binac_fast.data.table import Row, RowError, Table
from binac_fast.data.values import as_written, is_empty, structured
from binac_fast.errors import UserError


@dataclass(frozen=True)
class Role:
    """The names under which a role's column is looked for."""

    names: tuple[str, ...]  # the usual names; two of them in one table are ambiguous
    fallbacks: tuple[str, ...] = ()  # looked for only when none of `names` is there
    required: bool = True
    nested: str | None = None  # a key inside a column's objects, as a last resort


def chosen_columns(config: Config) -> dict[str, str]:
    """Return the column that --column names for each role."""
    return dict(pair.split("=", 1) for pair in config.column)


def find_column(table: Table, role: str, usual: Role, chosen: str | None) -> str | None:
    """Return the column for `role`. `chosen` is its --column value: a name, a+b, alternatives a,b, or "" for none."""
    if chosen is not None:
        return _chosen_column(table, role, chosen) if chosen or usual.required else None
    found = candidates(table, usual)
    if table.in_memory and role in found:  # `Dataset.map` adds a prompt, and leaves the question that it was made from
        return role
    if sorted(map(plain, found)) == ["input", "instruction"]:  # Alpaca's
        return "+".join(sorted(found, key=plain, reverse=True))
    if len(found) > 1:
        joining = f", or join them with --column prompt={'+'.join(found)}" if role == "prompt" else ""
        raise UserError(
            f"{table.name}: {_list(found)} could each be the {role}; choose with --column {role}=NAME{joining}"
        )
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
        if found := [column for column in table.columns if plain(column) in names]:
            return found
    return []


def cell(row: Row, column: str) -> Any:
    """Return the row's value in a column, or None. Dots reach into objects, and a+b joins texts as paragraphs."""
    if column in row.values:
        return row.values[column]
    if "+" in column:
        return _joined(row, column.split("+"))
    value: Any = row.values
    for key in column.split("."):
        value = structured(value)
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _joined(row: Row, columns: list[str]) -> str:
    """Join cells and their lists' items as paragraphs. Empty cells are skipped, but an empty question gives no text."""
    paragraphs = []
    for column in columns:
        items = value if isinstance(value := cell(row, column), list) else [value]
        if is_empty(value) and plain(column) in ("question", "instruction"):
            return ""
        try:
            paragraphs += [as_written(item, column) for item in items if not is_empty(item)]
        except RowError as error:
            raise UserError(f"{row.origin}: {error}") from None
    return "\n\n".join(paragraphs)


def _chosen_column(table: Table, role: str, chosen: str) -> str:
    for name in (chosen, *chosen.split(",")):
        parts = [name] if name in table.columns else [_spelling(table, part) for part in name.split("+")]
        if all(parts):
            return "+".join(parts)
    raise UserError(f"--column {role}={chosen}: {table.name} has no such column, only {_list(table.columns)}")


def _spelling(table: Table, name: str) -> str:
    """Return the table's own spelling of a column's name, or "" if it has no such column."""
    if name in table.columns or any(cell(row, name) is not None for row in table.rows):
        return name
    alike = candidates(table, Role((plain(name),)))
    return alike[0] if len(alike) == 1 else ""


def plain(column: str) -> str:
    return re.sub(r"[\s_-]+", "_", column.strip().lower())


def _list(columns: list[str]) -> str:
    return ", ".join(f"{column!r:.40}" for column in columns[:20]) + (", ..." if len(columns) > 20 else "")
