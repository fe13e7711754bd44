"""A cell as text or a list. Anything that would have to be guessed is a RowError."""

import ast
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from binac_fast.tasks.readers.json_rows import DECODER
from binac_fast.tasks.readers.rules import first_rules
from binac_fast.tasks.readers.table import MAX_TEXT, DecimalComma, RowError

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# "\frac" with one backslash is valid JSON: a form feed, then "rac". A tab at the start of a line may be indentation.
# Every alternative begins with its character, which lets the search skip to them.
_EATEN_BACKSLASH = re.compile(
    r"\f(?:rac|orall|box|lat)|\x08[a-z]{2}|\r(?:ight|(?:ho|angle|floor|ceil|vert|Vert|m)(?![A-Za-z]))"
    r"|\t(?:(?:imes|heta|riangle)(?![A-Za-z])|(?:ext(?:bf|it|rm|sf|tt)?|frac|binom|ilde)\{)"
    r"|\t(?<![\n\t]\t)(?:(?:anh?|au)(?= ?[-+\\^_({$}\d]| [A-Za-z]\b|\Z)|o(?= ?[\\\d]))"
    r"|\n(?:eq|abla|otin)(?![A-Za-z])(?! *[=(.,])"
)
_FIRST_EATEN_BACKSLASH = re.compile(
    r"\f(?:rac|orall)|\x08[a-z]{2}|\t(?:(?:imes|heta|riangle)\b|(?:ext|extbf|frac)\{)|\r(?:ight|ho\b)"
)
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|NULL!|DIV/0!|VALUE!|REF!|NAME\?|NUM!|SPILL!|ERROR!|#{2,})")


def is_empty(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def as_text(value: Any, what: str) -> str:
    """Text or a number, as typed but for the white space around it."""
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
    require_backslashes(text, what, _FIRST_EATEN_BACKSLASH if first_rules() else _EATEN_BACKSLASH)
    text = text.strip()
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise RowError(f"the {what} is a spreadsheet error, {text}")
    return text


def require_backslashes(text: str, what: str, eaten: re.Pattern[str] = _EATEN_BACKSLASH) -> None:
    if found := eaten.search(text):
        raise RowError(f"the {what} holds {found[0]!r}: LaTeX that lost its backslash; in JSON, write it as \\\\")


def as_list(value: Any, what: str) -> list[Any]:
    if is_empty(value):
        raise RowError(f"the {what} is missing or empty")
    found = structured(value)
    if not isinstance(found, list):
        raise RowError(f'the {what} must be a list, such as ["a", "b"], not {value!r:.60}')
    return found


def structured(value: Any) -> Any:
    """The list or object that a CSV cell spells, in JSON or as pandas writes it; any other value as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return DECODER.decode(value)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        literal = ast.literal_eval(value)
        if repr(literal) == value:  # NumPy's ['a' 'b'] is a literal too, of ['ab']
            return literal
    return value
