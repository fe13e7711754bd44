"""Solved inequalities and intervals as sets of real numbers, so that either form can stand for the other."""

import re
from collections.abc import Callable
from itertools import combinations
from typing import Any, NamedTuple

from sympy import FiniteSet, Interval, S, Union, oo

Number = Callable[[str], Any]  # LaTeX to a real number or an infinity, else None

_SIGNS = {
    r"\\leq?(?:slant)?(?![a-z])|<=": "≤",
    r"\\geq?(?:slant)?(?![a-z])|>=": "≥",
    r"\\neq?(?![a-z])|!=": "≠",
    r"\\lt(?![a-z])": "<",
    r"\\gt(?![a-z])": ">",
    r"\\left|\\right|\\[,;! ]|\\q?quad": " ",
    "∞": r"\\infty ",
    r"\\text[a-z]*\{([^{}]*)\}": r" \1 ",
    r"\\(?:cup|lor|vee)(?![a-z])|[∪或]": " or ",
    r"\\land|\\wedge": " and ",
}
_JOINT = re.compile(r",? *\b(or|and)\b|[,;](?![^(\[]*[)\]])")
_BUILDER = re.compile(r"\\\{ *[a-z](?: *\\in *\\mathbb\{R\})? *(?:\||:|\\mid)(.*)\\\}")
_INTERVAL = re.compile(r"(?:[a-z] *(?:\\in\b|∈))? *([(\[])([^,]+),([^,]+)([)\]])")
_VARIABLE = re.compile(r"[A-Za-z]|\\(?:theta|alpha|lambda)")
_MIRROR = str.maketrans("<≤>≥", ">≥<≤")


class Region(NamedTuple):
    points: Any
    variables: frozenset[str]  # none for intervals


def same_region(gold: str, answer: str, number: Number) -> bool | None:
    """None unless both are regions, and one of them is written with an inequality."""
    gold, answer = _plain(gold), _plain(answer)
    if not re.search("[<≤>≥≠]", gold + answer):
        return None
    wanted, given = _region(gold, number), _region(answer, number)
    if wanted is None or given is None:
        return None
    return len(wanted.variables | given.variables) == 1 and wanted.points == given.points


def _plain(latex: str) -> str:
    for pattern, replacement in _SIGNS.items():
        latex = re.sub(pattern, replacement, latex)
    builder = _BUILDER.fullmatch(latex.strip())
    return builder[1] if builder else latex


def _region(text: str, number: Number) -> Region | None:
    pieces = _JOINT.split(text)
    parts = [part for piece in pieces[::2] if (part := _part(piece.strip(), number))]
    if len(parts) != len(pieces[::2]):
        return None
    sets, variables = [part.points for part in parts], frozenset().union(*(part.variables for part in parts))
    if all(a.is_disjoint(b) for a, b in combinations(sets, 2)):
        return Region(Union(*sets), variables)
    # Parts that overlap are conditions that hold together, or else a hedge.
    if len(sets) == 2 and pieces[1] != "or" and (both := sets[0] & sets[1]) not in sets:
        return Region(both, variables)
    return None


def _part(text: str, number: Number) -> Region | None:
    if interval := _INTERVAL.fullmatch(text):
        low, high = number(interval[2]), number(interval[3])
        if low is None or high is None or low >= high:
            return None
        return Region(Interval(low, high, interval[1] == "(", interval[4] == ")"), frozenset())
    if text.startswith(r"\{") and text.endswith(r"\}") and (point := number(text[2:-2])) is not None:
        return Region(FiniteSet(point), frozenset())
    terms = [term.strip() for term in re.split("([<≤>≥≠=])", text)]
    if len(terms) in (3, 5) and _VARIABLE.fullmatch(terms[2]):
        variable, bounds = terms[2], [(terms[1].translate(_MIRROR), terms[0])]
        bounds += [(terms[3], terms[4])] if len(terms) == 5 else []
    elif len(terms) == 3 and _VARIABLE.fullmatch(terms[0]):
        variable, bounds = terms[0], [(terms[1], terms[2])]
    else:
        return None
    points = Interval(-oo, oo)
    for sign, latex in bounds:
        if (bound := number(latex)) is None:
            return None
        points &= _side(sign, bound)
    return None if points is S.EmptySet else Region(points, frozenset([variable]))


def _side(sign: str, bound: Any) -> Any:
    """The x for which `x sign bound` holds."""
    below, above = Interval(-oo, bound, True, sign != "≤"), Interval(bound, oo, sign != "≥", True)
    return {"<": below, "≤": below, ">": above, "≥": above, "≠": below | above, "=": FiniteSet(bound)}[sign]
