"""Symbolic comparison by math-verify. Only a worker imports this: a call may never return."""

import logging
import re
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from sympy import Expr, nsimplify

from binac_fast.rewards.math_regions import same_region

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time-outs are off

_SPACE = re.compile(r"\\q?quad|(?<!\\)\\[ ;:]|~")
# Plain-text math, and spellings that the parser would misread.
_REWRITES = {
    r"(?<![\\A-Za-z])sqrt\(([^()]*)\)": r"\\sqrt{\1}",
    r"(?<![\w.])(\d+\.?\d*)[eE](?:\+|(-))?0*(\d+)(?![\w.])": r"\1\\times 10^{\2\3}",
    r"√(\d+)": r"\\sqrt{\1}",
    r"(?<![\\A-Za-z])pi\b": r"\\pi",
    "°": r"^\\circ",
    r"(?<![\d^_.])(\d+) (\d+)/(\d+)": r"\1\\frac{\2}{\3}",
    r">=": r"\\ge ",
    r"<=": r"\\le ",
    r" != ": r" \\ne ",
    r"(?<![\d^_.])(\d++) (?=\d++(?![/\d]))": r"\1, ",  # it would add "3 4" up, as a mixed number
}
# What the parser drops as a unit: a number's base, the half of the day, and a word of scale.
_QUALIFIERS = (r"(?<=\d)_\{?(\d+)", r"\b([ap])\.?m\b", r"\b(thousand|million|billion)\b")


@lru_cache(maxsize=1024)
def _parse(latex: str) -> list[Any]:
    latex = re.sub(r"(?<=\d)(?:,\\! ?|\{,\}|\\,| )(?=\d{3}(?!\d))", "", " ".join(_SPACE.sub(" ", latex).split()))
    for pattern, replacement in _REWRITES.items():
        latex = re.sub(pattern, replacement, latex)
    config = [LatexExtractionConfig(boxed_match_priority=0)]
    # "first_match": a box that does not parse must not be searched for a part that does.
    return parse(rf"\boxed{{{latex}}}", config, extraction_mode="first_match", parsing_timeout=None)


def _equal(gold: str, answer: str) -> bool:
    for pattern in _QUALIFIERS:
        wanted, given = (re.findall(pattern, text.lower()) for text in (gold, answer))
        if wanted and given and wanted != given:
            return False
    if len(values := re.split(r"[,;](?=\W*[A-Za-z]\w* ?=)", answer)) > 1 and not re.search("[,;]", gold):
        return all(_equal(gold, value) for value in values)  # of "x=6, x=7" the parser keeps the last
    if max(gold.count(":"), answer.count(":")) > 1:  # it would divide through, and take 1:x:2 for 1:2:x
        terms = gold.split(":"), answer.split(":")
        return len(terms[0]) == len(terms[1]) and all(map(_equal, *terms))
    wanted, given = _parse(gold), _parse(answer)
    return verify(wanted, given, timeout_seconds=None) and not _differ_in_scale(wanted[0], given[0])


def _differ_in_scale(gold: Any, answer: Any) -> bool:
    """math-verify's tolerance is absolute, so it takes all tiny numbers for equal."""
    if not all(isinstance(value, Expr) and value.is_number and value.is_finite for value in (gold, answer)):
        return False
    size, gap = abs(gold.doit()).evalf(), abs((gold - answer).doit()).evalf()
    return bool(0 < size < 1e-3 and gap > 1e-3 * size)


def _real(latex: str) -> Any:
    value = next(iter(_parse(latex.strip().removeprefix("+"))), None)
    if isinstance(value, Expr) and value.is_number and value.is_extended_real:
        return nsimplify(value.doit(), rational=True)
    return None


def check(gold: str, answers: list[str], whole: str) -> bool:
    """Whether every answer is the gold one, or together they are its several values. `whole` has them unsplit."""
    if (same := same_region(gold, whole, _real)) is not None:
        return same
    # 2e-1 may also be twice Euler's number, less one.
    for reading in {gold, re.sub(r"^(\d+e)([-+]\d)$", r"\1 \2", gold)}:
        if all(_equal(reading, answer) for answer in answers):
            return True
    several = any(getattr(value, "is_FiniteSet", False) for value in _parse(gold))
    return several and len(answers) > 1 and _equal(gold, ", ".join(answers))


check(r"\frac{1}{2}", ["x = 0.5"], "x = 0.5")  # the parser and its imports are loaded outside any job's time limit
