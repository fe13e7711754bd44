"""Times, ratios and dates. math-verify would work them out, so that 4:30 would equal 2:15, and 3-5 equal 4-6."""

import re
from fractions import Fraction
from math import gcd

_NUMBER = r"\d{1,30}(?:\.\d{1,30})?"
_COLONS = re.compile(rf"({_NUMBER}(?::{_NUMBER})+|\d\d?(?=[ap]\.?m\.?$))(?:([ap])\.?m\.?|[a-z' ]*)")
_CLOCK = re.compile(r"\d\d?(?::[0-5]\d){0,2}")  # or minutes and seconds
_CHAIN = re.compile(r"\d+(?:-\d+)+|\d+(?:/\d+){2,}")  # a date, a range or a game's score


def same_terms(gold: str, answer: str) -> bool | None:
    """Compare two times, ratios or dates term by term.

    None leaves the decision to math-verify: neither is such an answer, or one is a ratio that may equal a fraction.
    """
    gold, answer = (re.sub(r"\\(?:text[a-z]*|mathrm|mbox)|\\[,;! ]|[{}~\s]", "", t.lower()) for t in (gold, answer))
    if _CHAIN.fullmatch(gold):
        return re.split("[-/]0*", f"-{gold}") == re.split("[-/]0*", f"-{answer}")
    wanted, given = (_COLONS.fullmatch(re.sub(r"\\colon|∶", ":", text)) for text in (gold, answer))
    if not (wanted and given):
        one = wanted or given
        return None if not one or _may_be_number(one) or (":" in gold and ":" in answer) else False
    a, b = ([Fraction(term) for term in match[1].split(":")] for match in (wanted, given))
    if not _CLOCK.fullmatch(wanted[1]):
        return len(a) == len(b) and (a == b or (all(a + b) and len({x / y for x, y in zip(a, b, strict=True)}) == 1))
    return (a == b and not (wanted[2] and given[2])) or _time(a, wanted[2]) == _time(b, given[2])


def _may_be_number(match: re.Match[str]) -> bool:
    terms = match[1].split(":")
    plain = len(terms) == 2 and not match[2] and not any(re.match(r"0\d", term) for term in terms)
    return len(terms) == 1 or (plain and (not _CLOCK.fullmatch(match[1]) or gcd(*map(int, terms)) == 1))


def _time(terms: list[Fraction], half: str | None) -> list[Fraction]:
    return [terms[0] % 12 + 12 * (half == "p") if half else terms[0], *terms[1:], Fraction(0), Fraction(0)][:3]
