"""JSON and JSON Lines: objects one after another, or in an array, whichever the file's name says."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from binac_fast.data.table import Row, TypedFloat
from binac_fast.errors import UserError

_VISIBLE = re.compile(r"\S")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return found


DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=TypedFloat)


def json_rows(text: str, name: str) -> Iterator[Row]:
    """Decodes a row at a time, because json.loads does not tell on which line a value began."""
    at, line, items = 0, 1, 0

    def move(to: int) -> None:
        nonlocal at, line
        end = found.start() if (found := _VISIBLE.search(text, to)) else len(text)
        at, line = end, line + text.count("\n", at, end)

    move(0)
    if listed := text.startswith("[", at):
        move(at + 1)
    while not (text.startswith("]", at) if listed else at == len(text)):
        if listed and items:
            if not text.startswith(",", at):
                raise UserError(f"{name}, line {line}: not valid JSON: expected ',' or ']' after item {items}")
            move(at + 1)
        items += 1
        origin = f"{name}, line {line}" + (f", item {items}" if listed else "")  # a minified array is all on line 1
        values, end = _decode(text, at, origin)
        yield Row(origin, values)
        move(end)
    move(at + listed)
    if at < len(text):
        raise UserError(f"{name}, line {line}: more text after the array; a row is an object, {{...}}")


def _decode(text: str, at: int, origin: str) -> tuple[dict[str, Any], int]:
    try:
        value, end = DECODER.raw_decode(text, at)
    except json.JSONDecodeError as error:
        hint = "; write a backslash as \\\\" if "escape" in error.msg else ""
        where = f"line {error.lineno}, column {error.colno}: {text[error.pos : error.pos + 12]!r}"
        raise UserError(f"{origin}: not valid JSON: {error.msg} ({where}){hint}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin}: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"{origin}: a row must be an object, {{...}}, not {value!r:.40}")
    return value, end
