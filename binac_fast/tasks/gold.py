"""Extracting the gold answer from a cell that holds it alone or at the end of a worked solution."""

import math
import re
from typing import Any

from binac_fast.data.columns import Role
from binac_fast.data.table import RowError, Unusable
from binac_fast.data.values import as_written, structured
from binac_fast.rewards.math import why_no_gold
from binac_fast.rewards.math.answers import find_boxes

ANSWER = Role(
    ("answer", "final_answer", "ground_truth", "gold", "gold_answer", "expected_answer", "correct_answer"),
    ("solution", "target", "reference", "label", "output"),
    nested="reward_model.ground_truth",  # verl's
)

_GSM8K_MARK = re.compile(r"(?:^|\s)#### *([^\n#]+)\Z")
_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])\s*")
_UNBRACED = re.compile(rf"{_BOX.pattern}(\w)\b")  # MATH has a few "\boxed 2"
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_SPREADSHEET_TEXT = re.compile(r'="([^"]+)"')  # how exports keep Excel from making 7 of 007
_DAMAGE = {
    rf"\d\d?-{_MONTH}|{_MONTH}-\d\d": "is what a spreadsheet makes of a fraction; format the column as text",
    r"#(?:N/A|[A-Z/0]+[!?]|#{2,})": "is a spreadsheet error",
    r"[-+]?\d{1,3}(?:[\s'’]\d{3})+(?:[.,]\d+)?|[-+\d. ]*[¼-¾⅐-⅞０-９]": "needs plain digits, as in 25000 or 1/2",
}
_ROUNDED_INTEGER = re.compile(r"-?\d\.\d{14,}e\+\d+")  # what Arrow and pandas make of an integer beyond 64 bits
_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}(?!\S)")
_SENTENCE_WORDS = 4
# A bare answer has no use for these characters, so each is a command whose backslash JSON took for an escape.
_EATEN_BACKSLASH = re.compile(r"[\t\f\r\x08][A-Za-z]+|\n(?:e|eq|u|eg|ot|mid|leq|geq)(?![A-Za-z])")


def gold_answer(value: Any) -> str:
    listed = structured(value)  # OlympiadBench has ["5"]; the text [5] may be a matrix
    if isinstance(listed, list) and len(listed) == 1 and (listed is value or isinstance(listed[0], str)):
        value = listed[0]
    if value in (math.inf, -math.inf):
        raise RowError("the answer is not a finite number; write infinity as \\infty")
    if type(value) is float and _ROUNDED_INTEGER.fullmatch(repr(value)):
        raise Unusable(f"the answer {value} was stored as a float, which has lost its last digits")
    text = (str(value) if isinstance(value, dict) else as_written(value, "answer")).rstrip()
    if text.isascii() and text.isdecimal():
        return text
    if marked := _GSM8K_MARK.search(text) or _SPREADSHEET_TEXT.fullmatch(text.strip()):
        text = marked[1]
    elif _BOX.search(text):
        text = _boxed(text)
    elif "\\text" not in text and len(_WORD.findall(text)) >= _SENTENCE_WORDS and not why_no_gold(text):
        raise Unusable(f"the answer {text!r:.60} is prose with no \\boxed{{}}; give the bare answer")
    if found := _EATEN_BACKSLASH.search(text):
        raise RowError(f"the answer holds {found[0]!r}: LaTeX that lost its backslash; in JSON, write it as \\\\")
    text = text.strip()
    for pattern, fault in _DAMAGE.items():
        if re.fullmatch(pattern, text):
            raise RowError(f"the answer {text!r:.40} {fault}")
    if reason := why_no_gold(text):
        raise Unusable(f"the answer {text!r:.60} {reason}")
    return text


def _boxed(text: str) -> str:
    text = _UNBRACED.sub(r"\\boxed{\1}", text)
    found = [text[start : end - 1].partition("{")[2].strip(" \n") for start, end, _ in find_boxes(text)]
    if len(set(found)) != 1 or len(found) != len(_BOX.findall(text)):  # several, or one that is empty or never closes
        raise Unusable("the solution has no single boxed answer")
    return found[0]
