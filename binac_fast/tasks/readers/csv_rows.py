"""CSV and TSV. Every cell stays text: nothing is taken for a number, a date or a missing value."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator

from binac_fast.errors import UserError
from binac_fast.tasks.readers.table import MAX_TEXT, DecimalComma, Row

_SEPARATOR_LINE = re.compile(r"sep=([^\n\"])(?=\n)")  # Excel's own first line
_FIRST_SEPARATOR = re.compile(r'\s*+(?:"[^"]*+"|[^\n",;\t]++)*+([,;\t])')
_DECIMAL_COMMA = re.compile(r"[-+]?\d[\d. ]*,\d+")


def csv_rows(text: str, name: str) -> Iterator[Row]:
    if declared := _SEPARATOR_LINE.match(text):
        return _rows(text[declared.end() :], name, declared[1])
    used = _FIRST_SEPARATOR.match(text)  # in the header
    return _rows(text, name, used[1] if used else ",")


def tsv_rows(text: str, name: str) -> Iterator[Row]:
    return _rows(text, name, "\t")


def _rows(text: str, name: str, separator: str) -> Iterator[Row]:
    records = _records(text, name, separator)
    header_line, header = next(records, (0, []))
    for column, count in Counter(header).items():
        if column and count > 1:
            raise UserError(f"{name}, line {header_line}: the column {column!r} is given twice")
    for line, cells in records:
        origin = f"{name}, line {line}"
        if len(cells) != len(header):
            raise UserError(
                f"{origin}: {len(cells)} cells, but the header (line {header_line}) has {len(header)}; "
                f"the column names must come first, and a cell that holds {separator!r} needs double quotes"
            )
        if cells == header:
            raise UserError(f"{origin}: the header again; remove this line")
        # An unnamed first column is pandas' row index.
        if any(cell and not column for column, cell in zip(header[1:], cells[1:], strict=True)):
            raise UserError(
                f"{origin}: a value in a column that the header (line {header_line}) does not name; "
                "the column names must come first, with no title above them"
            )
        if separator == ";":
            cells = [DecimalComma(cell) if _DECIMAL_COMMA.fullmatch(cell) else cell for cell in cells]
        yield Row(origin, {column: cell for column, cell in zip(header, cells, strict=True) if column})


def _records(text: str, name: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The records that hold anything, each with the line on which it begins."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{name}, line {line}: {error}; a quoted cell ends with " and writes a quote inside it as ""'
        ) from None
