"""Reading a cell as text or as a list. An ambiguous value raises a RowError."""

import ast
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from binac_fast.data.json_rows import DECODER
from binac_fast.data.table import MAX_TEXT, DecimalComma, RowError

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def is_empty(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def as_text(value: Any, what: str) -> str:
    """Return text or a number as a string, without the white space around it."""
    return as_written(value, what).strip()


def as_written(value: Any, what: str) -> str:
    if is_empty(value):
        raise RowError(f"the {what} is missing or empty")
    if not isinstance(value, str | int | float | Decimal):
        raise RowError(f"the {what} must be text or a number, not {value!r:.60}")
    if isinstance(value, DecimalComma):
        raise RowError(f"the {what} {value} may have a decimal comma; write a decimal point, or ', ' in a list")
    text = str(value)
    if len(text) > MAX_TEXT:
        raise RowError(f"the {what} is longer than {MAX_TEXT:,} characters, which is the limit")
    if found := _NOT_TEXT.search(text):
        raise RowError(f"the {what} holds {found[0]!a}, which is not text")
    return text


def as_list(value: Any, what: str) -> list[Any]:
    if is_empty(value):
        raise RowError(f"the {what} is missing or empty")
    found = structured(value)
    if not isinstance(found, list):
        raise RowError(f'the {what} must be a list, such as ["a", "b"], not {value!r:.60}')
    return found


def structured(value: Any) -> Any:
    """Parse a cell that spells a list or an object, in JSON or as pandas writes it. Other values stay as they are."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return DECODER.decode(value)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        literal = ast.literal_eval(value)
        if repr(literal) == value:  # NumPy's ['a' 'b'] is a literal too, of ['ab']
            return literal
    return value
