"""Symbolic comparison by math-verify. Only a worker imports this: a call may never return."""

import logging
import re
from functools import lru_cache
from typing import Any

from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig, normalize_latex
from math_verify.grader import should_treat_as_complex, verify
from sympy import Eq, Expr, FiniteSet, Interval, Symbol, Tuple

from binac_fast.rewards.math_regions import same_region
from binac_fast.rewards.math_units import labels_agree, split_label

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time-outs are off

# math-verify's `parse` takes no setting for case, so its parser is called directly.
_NORMALIZATION = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp|sqrt"
# Plain-text math, and spellings that the parser would misread.
_REWRITES = {
    r"\\q?quad|(?<!\\)\\[ ;:]|~|\s+": " ",
    r"(?<=\d)(?:,\\! ?|\{,\}|\\,| )(?=\d{3}(?!\d))": "",
    r" ?\*\* ?": "^",
    r"\^(-[\w.]+)": r"^{\1}",
    rf"(?<![\\A-Za-z])(?:(?:{_FUNCTIONS})(?=[(\d\\^_]| [\w(\\])|(?:pi|theta|alpha|beta)\b)": r"\\\g<0>",
    r"(?<![\w.])(\d+\.?\d*)[eE](?:\+|(-))?0*(\d+)(?![\w.])": r"\1\\times 10^{\2\3}",
    r"√(\d+)": r"\\sqrt{\1}",
    r"(?<![\d^_.])(\d+) (\d+)/(\d+)": r"\1\\frac{\2}{\3}",
    r"(?<![\d^_.])(\d++) +(?=\d++(?![/\d]))": r"\1, ",  # it would add "3 4" up, as a mixed number
}
_SIGNS = {"°": r"^\circ", "∞": r"\infty ", "∈": r"\in ", "√": r"\sqrt", r"\lt": "<", r"\gt": ">"}
_SIGNS |= {"≥": r"\ge ", ">=": r"\ge ", "≤": r"\le ", "<=": r"\le ", "≠": r"\ne ", " != ": r"\ne "}
_GROUP = re.compile(r"(\\sqrt|\^) ?\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)")
_TOKEN = re.compile(r"((?:, ?)?(?:\\text\{[ ,]*(?:or|and) *\}|\b(?:or|and)\b)|(?<!\\)[,;])|[(\[{]|[)\]}]")
_THOUSANDS = re.compile(r"(?<![\d,.])\d{1,3}(?:,\d{3})+(?!\d|,\d)")
_BASE = re.compile(r"(?<=\d)_\{?(\d+)")  # which the parser drops


def _latex(text: str) -> str:
    for sign, command in _SIGNS.items():
        text = text.replace(sign, command)
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text)
    while _GROUP.search(text):
        text = _GROUP.sub(r"\1{\2}", text)
    return text


@lru_cache(maxsize=1024)
def _parse(latex: str) -> Any:
    """The expression, or the normalised text where there is none."""
    latex = normalize_latex(latex, _NORMALIZATION).removeprefix(r"\approx").rstrip(".")
    real = not should_treat_as_complex(re.sub(r"\bi\b", "", latex))  # else the i of "2 i" and "2i" would differ
    for part in (latex, latex.rpartition("=")[2]):  # a left side may be words
        try:
            return latex2sympy(part, is_real=real, normalization_config=None, conversion_config=_CONVERSION)
        except Exception:  # the parser has no class of its own
            continue
    return latex


def _listed(latex: str) -> list[str]:
    """What commas, "or" and "and" separate outside brackets."""
    parts, start, depth = [], 0, 0
    for token in _TOKEN.finditer(latex):
        if not token[1]:
            depth += 1 if token[0] in "([{" else -1
        elif not depth and not any(m.start() < token.start() < m.end() for m in _THOUSANDS.finditer(latex)):
            parts, start = [*parts, latex[start : token.start()]], token.end()
    return [part.strip() for part in (*parts, latex[start:]) if part.strip()]


def _members(value: Any) -> list[Any]:
    """Of a set, or of a value with a plus-minus sign."""
    if isinstance(value, Eq) and isinstance(value.rhs, FiniteSet):
        return [Eq(value.lhs, member, evaluate=False) for member in _members(value.rhs)]
    return list(getattr(value, "_unsorted_args", value.args)) if isinstance(value, FiniteSet) else [value]


def _values(text: str, labelled: bool = True) -> list[tuple[Any, str]]:
    parts = [split_label(part) if labelled else (part, "") for part in _listed(_latex(text))]
    return [(member, label) for value, label in parts for member in _members(_parse(value))]


def _same(gold: tuple[Any, str], answer: tuple[Any, str]) -> bool:
    (wanted, gold_label), (given, label) = gold, answer
    if isinstance(wanted, Symbol) and isinstance(given, Symbol) and wanted.name.strip() != given.name.strip():
        return False  # math-verify ignores the case of a name such as R_1
    equal = labels_agree(gold_label, label) and verify(wanted, given, timeout_seconds=None)
    return equal and not _differ_in_scale(wanted, given)


def _pair_off(wanted: list[tuple[Any, str]], given: list[tuple[Any, str]]) -> bool:
    """Each gold value needs its own match, in any order. A single one may be given more than once."""
    if len(wanted) == 1 and given and all(_same(wanted[0], value) for value in given):
        return True
    if len(wanted) != len(given):  # a point's coordinates may lack their brackets
        wanted, given = _coordinates(wanted), _coordinates(given)
        return len(wanted) == len(given) and all(map(_same, wanted, given))
    for value in wanted:
        if (match := next((i for i, other in enumerate(given) if _same(value, other)), None)) is None:
            return False
        given = given[:match] + given[match + 1 :]
    return True


def _coordinates(values: list[tuple[Any, str]]) -> list[tuple[Any, str]]:
    match values:
        case [(Tuple(args=terms), label)] | [(Interval(args=(*terms, _, _), is_open=True), label)]:
            return [(term, label) for term in terms]
    return values


def _equal(gold: str, answer: str) -> bool:
    if (bases := _BASE.findall(gold)) and _BASE.findall(answer) not in ([], bases):
        return False
    if max(gold.count(":"), answer.count(":")) > 1:  # it would divide through, and take 1:x:2 for 1:2:x
        terms = gold.split(":"), answer.split(":")
        return len(terms[0]) == len(terms[1]) and all(map(_equal, *terms))
    wanted, given = _values(gold), _values(answer)
    if _pair_off(wanted, given):
        return True
    # Unless both end in words, a label may be variables after all, as in "2 abc".
    labels = ["".join(label for _, label in values) for values in (wanted, given)]
    doubtful = any(labels) and not all(re.search("[A-Za-z]{3}", label) for label in labels)
    return doubtful and _pair_off(_values(gold, False), _values(answer, False))


def _differ_in_scale(gold: Any, answer: Any) -> bool:
    """math-verify's tolerance is absolute, so it takes all tiny numbers for equal."""
    if not all(isinstance(value, Expr) and value.is_number and value.is_finite for value in (gold, answer)):
        return False
    size, gap = abs(gold.doit()).evalf(), abs((gold - answer).doit()).evalf()
    return bool(0 < size < 1e-3 and gap > 1e-3 * size)


def check(gold: str, answers: list[str], whole: str) -> bool:
    """Whether every answer is the gold one, or together they are its several values. `whole` has them unsplit."""
    if (same := same_region(_latex(gold), _latex(whole), _parse)) is not None:
        return same
    # 2e-1 may also be twice Euler's number, less one.
    for reading in {gold, re.sub(r"^(\d+e)([-+]\d)$", r"\1 \2", gold)}:
        if all(_equal(reading, answer) for answer in answers):
            return True
    return len(answers) > 1 and len(_values(gold)) > 1 and _equal(gold, ", ".join(answers))


check(r"\frac{1}{2}", ["x = 0.5"], "x = 0.5")  # the parser and its imports are loaded outside any job's time limit
