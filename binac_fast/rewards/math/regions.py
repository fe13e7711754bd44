"""Solved inequalities and intervals as sets of real numbers, so that either form can stand for the other."""

from itertools import combinations
from typing import Any

from sympy import And, Eq, Expr, FiniteSet, Interval, Rel, Set, Union, nsimplify, oo


def as_region(parts: list[Any], either: bool) -> Any:
    """Return the set that the parts describe, or None if one is not solved. `either` says that "or" joins them."""
    sets = [_points(part) for part in parts]
    if not sets or None in sets:
        return None
    if all(a.is_disjoint(b) for a, b in combinations(sets, 2)):
        return Union(*sets)
    # Parts that overlap are conditions that hold together, or else a hedge.
    return both if len(sets) == 2 and not either and (both := sets[0] & sets[1]) not in sets else None


def _points(part: Any) -> Any:
    if isinstance(part, Eq) and isinstance(part.rhs, Set):  # how "x in [0, 1]" is parsed
        part = part.rhs
    if isinstance(part, Set):
        return None if part.free_symbols else _exact(part)
    points = Interval(-oo, oo)
    for relation in part.args if isinstance(part, And) else [part]:
        relation = relation.reversed if isinstance(relation, Rel) and relation.rhs.is_Symbol else relation
        if not (isinstance(relation, Rel) and relation.lhs.is_Symbol and relation.rhs.is_comparable):
            return None
        sign, bound = relation.rel_op, _exact(relation.rhs)
        below, above = Interval(-oo, bound, True, sign != "<="), Interval(bound, oo, sign != ">=", True)
        points &= {"==": FiniteSet(bound), "!=": below | above}.get(sign, below if "<" in sign else above)
    return None if points.is_empty else points


def _exact(value: Any) -> Any:
    if isinstance(value, Set):
        return (FiniteSet if value.is_FiniteSet else value.func)(*map(_exact, value.args))
    return nsimplify(value.doit(), rational=True) if isinstance(value, Expr) else value
