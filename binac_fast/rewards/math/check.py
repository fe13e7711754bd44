"""Symbolic comparison by math-verify. Only a worker imports this: a call may never return."""

import logging
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig, normalize_latex
from math_verify.grader import should_treat_as_complex, verify
from sympy import Eq, Expr, FiniteSet, Interval, Symbol, Tuple

from binac_fast.rewards.math.regions import as_region
from binac_fast.rewards.math.units import labels_agree, split_label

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
    r"√(\d+|\([^()]*\)|\w)": r"\\sqrt{\1}",
    r"(?<![\d^_.])(\d+) (\d+)/(\d+)": r"\1\\frac{\2}{\3}",
    r"(?<![\d^_.])(\d++) +(?=\d++(?![/\d]))": r"\1, ",  # it would add "3 4" up, as a mixed number
}
_SIGNS = {"°": r"^\circ", "∞": r"\infty ", "∈": r"\in ", "∪": r"\cup ", r"\lt": "<", r"\gt": ">"}
_SIGNS |= {"≥": r"\ge ", ">=": r"\ge ", "≤": r"\le ", "<=": r"\le ", "≠": r"\ne ", " != ": r"\ne "}
_GROUP = re.compile(r"(\\sqrt|\^) ?\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)")
_OR = r"\bor\b|\\lor|\\vee|或"
_JOINT = rf"(?:\\text\{{[ ,]*)?(?:{_OR}|\band\b|\\land|\\wedge)(?: *\}})?|(?<!\\)[,;]"
_TOKEN = re.compile(rf"(?<![\d,.])\d{{1,3}}(?:,\d{{3}})+(?!,?\d)|({_JOINT})|([(\[{{])|([)\]}}])")  # 1,000 is one value
_BUILDER = re.compile(r"(?:\\left)?\\\{ *[a-z](?: *\\in *\\mathbb\{R\})? *(?:\||:|\\mid)(.*?)(?:\\right)?\\\}")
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
    """Parse LaTeX into a SymPy expression. If that fails, return the normalised text."""
    latex = normalize_latex(latex, _NORMALIZATION).removeprefix(r"\approx").rstrip(".")
    real = not should_treat_as_complex(re.sub(r"\bi\b", "", latex))  # else the i of "2 i" and "2i" would differ
    for part in (latex, latex.rpartition("=")[2]):  # a left side may be words
        with suppress(Exception):  # the parser raises no class of its own
            return latex2sympy(part, is_real=real, normalization_config=None, conversion_config=_CONVERSION)
    return latex


def _listed(latex: str) -> list[str]:
    """Split a list at each comma, "or" and "and" outside brackets."""
    parts: list[str] = []
    start = depth = 0
    for token in _TOKEN.finditer(latex):
        depth += bool(token[2]) - bool(token[3])
        if token[1] and not depth:
            parts, start = [*parts, latex[start : token.start()]], token.end()
    return [part.strip() for part in (*parts, latex[start:]) if part.strip()]


def _members(value: Any) -> list[Any]:
    """List the members of a set, or the two values of a plus-minus sign. Any other value is its only member."""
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
    """Whether each gold value has its own match, in any order. If there is only one, the reply may repeat it."""
    if len(wanted) == 1 and given and all(_same(wanted[0], value) for value in given):
        return True
    if len(wanted) != len(given):  # a point's coordinates may lack their brackets
        point, terms = sorted(([value for value, _ in values] for values in (wanted, given)), key=len)
        is_point = len(point) == 1 and isinstance(point[0], Tuple | Interval)
        return is_point and verify(point, Tuple(*terms, sympify=False), timeout_seconds=None)
    for value in wanted:
        if (match := next((i for i, other in enumerate(given) if _same(value, other)), None)) is None:
            return False
        given = given[:match] + given[match + 1 :]
    return True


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
    """Whether two tiny numbers differ. math-verify's tolerance is absolute, so it finds them all equal."""
    if not all(isinstance(value, Expr) and value.is_number and value.is_finite for value in (gold, answer)):
        return False
    size, gap = abs(gold.doit()).evalf(), abs((gold - answer).doit()).evalf()
    return bool(0 < size < 1e-3 and gap > 1e-3 * size)


def check(gold: str, answers: list[str], whole: str) -> bool:
    """Whether every answer equals the gold one, or the answers together are its several values.

    `whole` is the answers as the reply wrote them, before they were split at "or" and "and".
    """
    if re.search(r"[<>]|\\[lgn]e(?!ft)", _latex(f"{gold} {whole}")):
        parts = [[_parse(part) for part in _listed(_BUILDER.sub(r"\1", _latex(text)))] for text in (gold, whole)]
        wanted, given = map(as_region, parts, [bool(re.search(_OR, text)) for text in (gold, whole)])
        if wanted is not None and given is not None:
            return wanted == given and len(Tuple(*parts[0], *parts[1]).free_symbols) == 1
    readings = {gold, re.sub(r"^(\d+e)([-+]\d)$", r"\1 \2", gold)}  # 2e-1 may also be twice Euler's number, less one
    if any(all(_equal(reading, answer) for answer in answers) for reading in readings):
        return True
    return len(answers) > 1 and len(_values(gold)) > 1 and _equal(gold, ", ".join(answers))


check(r"\frac{1}{2}", ["x = 0.5"], "x = 0.5")  # the parser and its imports are loaded outside any job's time limit
