"""JSON and JSON Lines: objects one after another, or in an array, whichever the file's name says."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from binac_fast.errors import UserError
from binac_fast.tasks.readers.table import Row, TypedFloat

_SPACE = re.compile(r"\s*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return found


DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=TypedFloat)


def json_rows(text: str, name: str) -> Iterator[Row]:
    cursor = _Cursor(text, name)
    if not cursor.take("["):
        while not cursor.at_end():
            yield cursor.row()
        return
    item = 0
    while not cursor.take("]"):
        if item and not cursor.take(","):
            raise UserError(f"{cursor.origin}: not valid JSON: expected ',' or ']' after item {item}")
        item += 1
        yield cursor.row(f", item {item}")  # a minified array is all on line 1
    if not cursor.at_end():
        raise UserError(f"{cursor.origin}: more text after the array; a row is an object, {{...}}")


class _Cursor:
    """Decodes a row at a time, because json.loads does not tell on which line a value began."""

    def __init__(self, text: str, name: str) -> None:
        self.text, self.name, self.at, self.line = text, name, 0, 1
        self._move(0)

    @property
    def origin(self) -> str:
        return f"{self.name}, line {self.line}"

    def at_end(self) -> bool:
        return self.at == len(self.text)

    def take(self, mark: str) -> bool:
        found = self.text.startswith(mark, self.at)
        if found:
            self._move(self.at + 1)
        return found

    def row(self, item: str = "") -> Row:
        origin = self.origin + item
        try:
            value, end = DECODER.raw_decode(self.text, self.at)
        except json.JSONDecodeError as error:
            hint = "; write a backslash as \\\\" if "escape" in error.msg else ""
            where = f"line {error.lineno}, column {error.colno}: {self.text[error.pos : error.pos + 12]!r}"
            raise UserError(f"{origin}: not valid JSON: {error.msg} ({where}){hint}") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{origin}: {error}") from None
        if not isinstance(value, dict):
            raise UserError(f"{origin}: a row must be an object, {{...}}, not {value!r:.40}")
        self._move(end)
        return Row(origin, value)

    def _move(self, to: int) -> None:
        space = _SPACE.match(self.text, to)
        assert space
        self.line += self.text.count("\n", self.at, space.end())
        self.at = space.end()
