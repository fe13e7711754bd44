"""Times of day and ratios of numbers. math-verify reads a colon as a division, so that 4:30 would equal 2:15."""

import re
from fractions import Fraction
from math import gcd

_NUMBER = r"\d{1,30}(?:\.\d{1,30})?"
_COLONS = re.compile(rf"({_NUMBER}(?::{_NUMBER})+)(?:([ap])\.?m\.?|[a-z' ]*)")
_CLOCK = re.compile(r"\d\d?(?::[0-5]\d){1,2}")  # or minutes and seconds


def same_colons(gold: str, answer: str) -> bool | None:
    """None if neither has colons, or if one is a ratio of two numbers, which may equal the other as a fraction."""
    wanted, given = _COLONS.fullmatch(_plain(gold)), _COLONS.fullmatch(_plain(answer))
    if not (wanted and given):
        one = wanted or given
        if one and one[2] and wanted and _plain(answer) == f"{one[1].removesuffix(':00')}{one[2]}m":
            return True
        return None if not one or _is_fraction(one) or (":" in gold and ":" in answer) else False
    a, b = _terms(wanted), _terms(given)
    if not _CLOCK.fullmatch(wanted[1]):
        return len(a) == len(b) and (a == b or (all(a + b) and len({x / y for x, y in zip(a, b, strict=True)}) == 1))
    if bool(wanted[2]) != bool(given[2]) and a == b:
        return True
    return _time(wanted) == _time(given)


def _plain(latex: str) -> str:
    latex = re.sub(r"\\(?:text[a-z]*|mathrm|mbox)|\\[,;! ]|[{}~\s]", "", latex.lower())
    return latex.replace("\\colon", ":").replace("∶", ":")


def _terms(match: re.Match[str]) -> list[Fraction]:
    return [Fraction(term) for term in match[1].split(":")]


def _is_fraction(match: re.Match[str]) -> bool:
    terms = match[1].split(":")
    plain = len(terms) == 2 and not match[2] and not any(re.match(r"0\d", term) for term in terms)
    return plain and (not _CLOCK.fullmatch(match[1]) or gcd(*map(int, terms)) == 1)


def _time(match: re.Match[str]) -> list[Fraction]:
    hours, *rest = _terms(match)
    return [hours % 12 + 12 * (match[2] == "p") if match[2] else hours, *rest, Fraction(0)][:3]
