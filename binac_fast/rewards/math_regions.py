"""Solved inequalities and intervals as sets of real numbers, so that either form can stand for the other."""

import re
from collections.abc import Callable
from itertools import combinations
from typing import Any

from sympy import And, Eq, FiniteSet, Interval, Rel, Set, Union, nsimplify, oo

Parse = Callable[[str], Any]

_INEQUALITY = re.compile(r"[<≤>≥≠]|\\(?:[lgn]eq?|[lg]t)(?:slant)?(?![a-z])|!=")
_JOINT = re.compile(r",? *(?:\\text[a-z]*\{ *)?(\bor\b|\band\b|\\(?:cup|lor|vee|land|wedge)|[∪或])(?: *\})?")
_COMMA = re.compile(r"[,;](?![^(\[]*[)\]])")
_BUILDER = re.compile(r"(?:\\left)?\\\{ *[a-z](?: *\\in *\\mathbb\{R\})? *(?:\||:|\\mid)(.*?)(?:\\right)?\\\}")


def same_region(gold: str, answer: str, parse: Parse) -> bool | None:
    """None unless both are regions, and one of them is written with an inequality."""
    if not _INEQUALITY.search(f"{gold} {answer}"):
        return None
    variables: set[str] = set()
    wanted, given = _region(gold, parse, variables), _region(answer, parse, variables)
    return None if wanted is None or given is None else len(variables) == 1 and wanted == given


def _region(text: str, parse: Parse, variables: set[str]) -> Any:
    pieces = _JOINT.split(_COMMA.sub(" and ", _JOINT.sub(r" \1 ", _BUILDER.sub(r"\1", text))))
    sets = [_part(parse(piece), variables) for piece in pieces[::2]]
    if any(points is None for points in sets):
        return None
    if all(a.is_disjoint(b) for a, b in combinations(sets, 2)):
        return Union(*sets)
    # Parts that overlap are conditions that hold together, or else a hedge.
    together = len(sets) == 2 and pieces[1] in ("and", r"\land", r"\wedge")
    return both if together and (both := sets[0] & sets[1]) not in sets else None


def _part(value: Any, variables: set[str]) -> Any:
    if isinstance(value, Eq) and isinstance(value.rhs, Set):  # how "x in [0, 1]" is parsed
        value = value.rhs
    if isinstance(value, Interval) and not value.free_symbols:
        return Interval(_exact(value.start), _exact(value.end), value.left_open, value.right_open)
    if isinstance(value, FiniteSet) and all(point.is_number for point in value.args):
        return FiniteSet(*map(_exact, value.args))
    points = Interval(-oo, oo)
    for relation in value.args if isinstance(value, And) else [value]:
        if not isinstance(relation, Rel):
            return None
        relation = relation if relation.lhs.is_Symbol else relation.reversed
        if not (relation.lhs.is_Symbol and relation.rhs.is_number and relation.rhs.is_extended_real):
            return None
        variables.add(relation.lhs.name)
        points &= _side(relation.rel_op, _exact(relation.rhs))
    return None if points.is_empty else points


def _exact(number: Any) -> Any:
    return nsimplify(number.doit(), rational=True)


def _side(sign: str, bound: Any) -> Any:
    """The x for which `x sign bound` holds."""
    below, above = Interval(-oo, bound, True, sign != "<="), Interval(bound, oo, sign != ">=", True)
    return {"<": below, "<=": below, ">": above, ">=": above, "!=": below | above, "==": FiniteSet(bound)}[sign]
