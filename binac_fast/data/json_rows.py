"""Reading JSON: an array of objects, or objects one after another as in JSON Lines. The suffix does not matter."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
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
    if text.lstrip().startswith("["):
        with _explained(name):
            items = DECODER.decode(text)
        yield from (_row(f"{name}, item {number}", item) for number, item in enumerate(items, 1))
        return
    line, start, end = 1, 0, 0
    while found := _VISIBLE.search(text, end):  # not line by line, since jq spreads an object over several
        line, start = line + text.count("\n", start, found.start()), found.start()
        with _explained(origin := f"{name}, line {line}"):
            value, end = DECODER.raw_decode(text, start)
        yield _row(origin, value)


def _row(origin: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise UserError(f"{origin}: a row must be an object, {{...}}, not {value!r:.40}")
    return Row(origin, value)


@contextmanager
def _explained(origin: str) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        hint = "; write a backslash as \\\\" if "escape" in error.msg else ""
        where = f"line {error.lineno}, column {error.colno}: {error.doc[error.pos : error.pos + 12]!r}"
        raise UserError(f"{origin}: not valid JSON: {error.msg} ({where}){hint}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin}: {error}") from None
