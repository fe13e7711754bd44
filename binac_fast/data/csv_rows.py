"""CSV and TSV. Every cell stays text: nothing is taken for a number, a date or a missing value."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator

from binac_fast.data.table import MAX_TEXT, UNNAMED, DecimalComma, Row
from binac_fast.errors import UserError

_SEPARATOR_LINE = re.compile(r"sep=([^\n\"])(?=\n)")  # Excel's own first line
_FIRST_SEPARATOR = re.compile(r'\s*+(?:"[^"]*+"|[^\n",;\t]++)*+([,;\t])')
_NEEDED_QUOTES = re.compile(r'"[^",]*+(?:""|,)(?:""|[^"])*+"')  # round a cell that holds a quote or a comma
_OPEN_QUOTE = re.compile(r'^"(?:""|[^"\n])*+$', re.M)
_SPACED_QUOTES = re.compile(r' +"[^"]*"')  # it is unclear whether the quotes are text
_DECIMAL_COMMA = re.compile(r"[-+]?\d[\d. ]*,\d+")


def csv_rows(text: str, name: str) -> Iterator[Row]:
    if declared := _SEPARATOR_LINE.match(text):
        return _rows(text[declared.end() :], name, declared[1])
    used = _FIRST_SEPARATOR.match(text)  # in the header
    return _rows(text, name, used[1] if used else ",")


def tsv_rows(text: str, name: str) -> Iterator[Row]:
    """Quotes are text, unless the file is quoted as a spreadsheet or pandas would have quoted it."""
    lines = [line.split("\t") for line in text.split("\n") if line.strip()]
    # Lines of unequal width mean that a quoted cell holds a line break or a tab. With one column, an open quote does.
    whole_rows = len(set(map(len, lines))) == 1 and not (len(lines[0]) == 1 and _OPEN_QUOTE.search(text))
    needed = all(_NEEDED_QUOTES.fullmatch(cell) for cells in lines for cell in cells if '"' in cell)
    return _rows(text, name, "\t", quoted=not whole_rows or needed or '"' in lines[0][-1])


def _rows(text: str, name: str, separator: str, quoted: bool = True) -> Iterator[Row]:
    records = _records(text, name, separator, quoted)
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
        if separator != "\t" and (spaced := next(filter(_SPACED_QUOTES.fullmatch, cells), None)):
            raise UserError(f"{origin}: a space stands before the quotes of {spaced!r:.40}; remove it")
        if cells == header:
            raise UserError(f"{origin}: the header again; remove this line")
        if any(cell.strip() and not column for column, cell in zip(header[1:], cells[1:], strict=True)):
            raise UserError(
                f"{origin}: a value in a column that the header (line {header_line}) does not name; "
                "the column names must come first, with no title above them"
            )
        if separator == ";":
            cells = [DecimalComma(cell) if _DECIMAL_COMMA.fullmatch(cell.strip()) else cell for cell in cells]
        yield Row(
            origin,
            {column or UNNAMED: cell for column, cell in zip(header, cells, strict=True) if column or cell.strip()},
        )


def _records(text: str, name: str, separator: str, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each non-empty record with its line number. Cells are trimmed only if the header's are padded."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT))
    padded = any(cell != cell.strip() for cell in text.lstrip("\n").partition("\n")[0].split(separator))
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=padded,
        strict=True,
    )
    line = 1
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line, cells if padded else record
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{name}, line {line}: {error}; a quoted cell ends with " and writes a quote inside it as ""'
        ) from None
