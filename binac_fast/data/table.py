"""What every reader returns, and how much of it there may be."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from binac_fast.errors import UserError

MAX_BYTES = 2**30
MAX_ROWS = 1_000_000
# A source may exceed the two limits above this many times over if its distinct rows do not. Some repeat each problem
# for as many epochs.
MAX_EXCESS = 4
MAX_COLUMNS = 256
MAX_TEXT = 1_000_000  # characters in one value
UNNAMED = "Unnamed: 0"  # a first column that has no name, as pandas and datasets call it
_ROW_NUMBERS = {"id", "idx", "index", "uid", "uuid", "__index_level_0__", UNNAMED}  # copies of a problem differ in them


class Row(NamedTuple):
    origin: str  # "train.csv, line 7"
    values: dict[str, Any]


class RowError(Exception):
    """What is wrong with one row. Whoever catches it knows the row's origin."""


class Unusable(RowError):
    """A flaw that published sets have too. Such a row is dropped and counted, even in a user's own file."""


class TypedFloat(float):
    """A float that prints as it was typed: 1.10, not 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


class DecimalComma(str):
    """A cell such as 1,250 from a spreadsheet whose locale may write 1.250 that way."""


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[Row]
    columns: list[str]  # of all rows together; a JSON row may lack some
    editable: bool  # False for the Hub, where the user cannot mend a bad row
    repeats: int = 0  # rows left out as copies, to stay within the limits
    in_memory: bool = False  # given as a Python object, as to TRL


def collect(name: str, rows: Iterable[Row], *, editable: bool, in_memory: bool = False) -> Table:
    """All rows if they are within the limits, else one of each."""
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
    """Of rows that are read a few at a time, and may turn out to be copies."""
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
