"""The table of rows that every reader returns, and the limits on its size."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from binac_fast.errors import UserError

MAX_BYTES = 2**30
MAX_ROWS = 1_000_000
# A source may exceed the two limits above this many times over if its distinct rows do not. Some published sets
# repeat each problem once for every epoch.
MAX_EXCESS = 4
MAX_COLUMNS = 256
MAX_TEXT = 1_000_000  # characters in one value
UNNAMED = "Unnamed: 0"  # a first column that has no name, as pandas and datasets call it
_ROW_NUMBERS = {"id", "idx", "index", "uid", "uuid", "__index_level_0__", UNNAMED}  # ignored when rows are compared


class Row(NamedTuple):
    origin: str  # "train.csv, line 7"
    values: dict[str, Any]


class RowError(Exception):
    """A fault in one row. The caller that catches it adds the row's file and line."""


class Unusable(RowError):
    """A flaw that published sets have too. Such a row is dropped and counted, even in a user's own file."""


class TypedFloat(float):
    """A float that prints as it was typed: 1.10, not 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


class DecimalComma(str):
    """A cell such as 1,250 in a CSV with semicolons, where the comma may be a decimal point."""


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[Row]
    columns: list[str]  # every column that any row has
    editable: bool  # False for the Hub, where the user cannot mend a bad row
    repeats: int = 0  # rows left out as copies, to stay within the limits
    in_memory: bool = False  # given as a Python object, as to TRL


def collect(name: str, rows: Iterable[Row], *, editable: bool, in_memory: bool = False) -> Table:
    """Gather rows into a table. If they exceed the limits, only one copy of each distinct row is kept."""
    kept: list[Row] = []
    distinct: dict[int, Row] = {}
    columns: dict[str, Any] = {}
    count = size = distinct_size = 0
    for row in rows:
        text = repr(_unnumbered(row.values))
        count, size = count + 1, size + len(text)
        if distinct.setdefault(hash(text), row) is row:
            distinct_size += len(text)
            check_size(name, rows=len(distinct), size=distinct_size)
        check_source(name, rows=count)
        if count <= MAX_ROWS and size <= MAX_BYTES:
            first = distinct[hash(text)]
            kept.append(Row(row.origin, first.values) if first.values == row.values else row)
        columns.update(row.values)
        if len(columns) > MAX_COLUMNS:
            raise UserError(f"{row.origin}: more than {MAX_COLUMNS} columns, which is the limit")
    if not count:
        raise UserError(f"{name} has no rows of data")
    kept = kept if len(kept) == count else list(distinct.values())
    return Table(name, kept, list(columns), editable, count - len(kept), in_memory)


def check_source(name: str, *, rows: int = 0, size: int = 0) -> None:
    """Check a source's size before its repeated rows are removed, when it may be `MAX_EXCESS` times the limit."""
    check_size(name, rows=rows / MAX_EXCESS, size=size / MAX_EXCESS)


def check_size(name: str, *, rows: float = 0, size: float = 0) -> None:
    if rows > MAX_ROWS:
        raise UserError(f"{name} has more than {MAX_ROWS:,} rows, which is the limit; pass a sample of it")
    if size > MAX_BYTES:
        raise UserError(f"{name} holds more than {MAX_BYTES / 2**30:g} GiB, which is the limit; pass a sample of it")


def _unnumbered(values: dict[str, Any], nested: bool = False) -> list[Any]:
    return [
        (key, _unnumbered(value, True) if isinstance(value, dict) and not nested else value)
        for key, value in values.items()
        if key not in _ROW_NUMBERS
    ]
