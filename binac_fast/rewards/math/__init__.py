"""The math grader."""

import re
from collections.abc import Sequence
from decimal import Context, Decimal
from typing import Any

from binac_fast.rewards.columns import Texts, question_of, rows
from binac_fast.rewards.cues import in_digits
from binac_fast.rewards.math.answers import BOUND, POWER_OF_TEN, find_answers
from binac_fast.rewards.math.colons import same_terms
from binac_fast.rewards.math.units import labels_agree, split_label
from binac_fast.rewards.score import Failure, Results, Score
from binac_fast.rewards.workers import Pool, in_parallel

_pool = Pool("binac_fast.rewards.math.check")
_DECIMAL = re.compile(r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,4})?", re.A)
_DECIMAL_COMMA = re.compile(r"(?<=\d)(?:,|\{,\})(?=\d)(?!\d{3}(?!\d))(?!.*\.\d)")
_FRACTION = re.compile(r"-?(?:\\[dt]?frac\{?\d+\}?\{?\d+\}?|\d+/\d+)")
# Work that is left to do: math-verify would do it, and so pay for "3 + 4" or "\binom{5}{2}", the question repeated.
_OPERATION = re.compile(
    r"[\d)}] *(?:[-+*×÷]|\\times|\\cdot|\\div)(?! *10 *[\^⁻⁰¹²³⁴-⁹]| *[A-Za-z])|[\d)]\(-?\d|(?<!\\)!|\|"
    r"|\d(?<!(?<![\d.])10)(?:\\right|[)}]){0,6} ?(?:\^ ?[{(]?-?(?:\d|\\[dt]?frac)|[²³])"
    r"|\\(?:sum|prod|int|lim|[dt]?binom|choose|gcd|lcm|max|min|lfloor|lceil|sqrt|log|ln|det|[bp]?mod"
    r"|(?:arc)?(?:sin|cos|tan|cot|sec|csc))(?![a-z]|$)"
)
_OR = re.compile(
    r"(?<![_^{])\\(?:text[a-z]*|mbox)\{[\s,(]{0,3}(?:(?:or|and|maybe|perhaps|possibly)\b|(?=\d))([^{}]*)\}"
    r"|\b(?:or|and)\b"
)
_TEXT = re.compile(r"\\(?:text[a-z]*|mbox)\{([^{}]*)\}")
# An upright letter is a variable, unless it is a unit's symbol or a space sets it off.
_UPRIGHT = re.compile(r"(?<!\\[,; ])\\(?:mathrm|text)\{([xyz]+|(?![ghlmsACFJKLMNTVW])[A-Za-z])\}")
_NAMES = re.compile(r"\\(?!sqrt)[A-Za-z]+|_\{[^{}]*\}|_\w")  # commands and subscripts
_ONE_UNKNOWN = re.compile(r"(?=-|.*(?:\d|√))[^A-Za-z]*([a-z])(?! ?[(\d]|\^\{-1)(?:[^A-Za-z]|\1)*")
_ASSIGNMENT = re.compile(r"^(?:[A-Za-z]\w* ?=|(?:[A-Za-z]\w* ?)?(?:\\approx|≈))")
_SCIENTIFIC = re.compile(rf"(?<=\d){POWER_OF_TEN}$")
_SUPERSCRIPTS = str.maketrans("⁻⁺⁰¹²³⁴⁵⁶⁷⁸⁹", "-+0123456789")
# math-verify reads a word as a product of letters, so an anagram would pass.
_VERBATIM = re.compile(r"(?=.*[a-z]{3})[a-z ]+")
# What data sets and spreadsheets write where there is no answer, and a number whose second operand is lost.
_PLACEHOLDER = re.compile(
    r"(?i:proof|prove|not[ _]?(?:found|available|given)|nan|null|n/a|tb[ad]|todo|missing|placeholder)\.?"
    r"|None|<?NA>?|NaT|\\N|[-–—?._/ ]*|[-\d., ]*\d ?[-+*/^=]"
)
_PROGRAM = re.compile(r"""\{\s*["']\w+["'] ?:|(?:^|["'])(?:assert |def \w+\(|class \w+[:(]|import \w)""", re.M)


def math_reward(completions: Texts, answer: Sequence[Any], prompts: Texts | None = None, **_: Any) -> Results[Score]:
    """1 where a reply's final answer equals the gold one (bare LaTeX, a number or a worked solution), else 0."""
    return Results(in_parallel(_grade, rows(completions, answer=answer, prompts=prompts)))


def why_no_gold(text: str) -> str:
    """Say why a gold answer cannot be graded against, or return "" if it can."""
    if _PROGRAM.search(text):
        return "is a program or its tests, which the math grader cannot run; give a test_list, or your own --reward"
    return ("is a placeholder" if text else "has no value") if _PLACEHOLDER.fullmatch(text.strip("$ ")) else ""


def _grade(reply: str, answer: Any, prompt: Any) -> Score | Failure | None:
    if answer is None:
        return None
    if isinstance(answer, list | tuple) and len(answer) == 1:
        answer = answer[0]
    gold = str(answer)
    gold = _bare(", ".join(find_answers(gold)) if "####" in gold or r"\boxed" in gold else gold)
    if reason := why_no_gold("" if isinstance(answer, float) and _number(gold) is None else gold):
        return Failure(f"the gold answer {answer!r:.60} {reason}")
    found = [_bare(text) for text in find_answers(reply)]
    if not found:
        alone = _spelling(reply.strip("*. \n")) == _spelling(gold)  # a reply of just a word
        return Score(alone, parsed=alone)
    if all(_spelling(text) == _spelling(gold) for text in found):
        return Score(1.0)
    if any(map(BOUND.search, found)) or all(_VERBATIM.fullmatch(_spelling(text)) for text in (gold, *found)):
        return Score(0.0)
    if re.fullmatch(r"-?\d+\.\d+", gold):  # else 3,5 is two values
        found = [_DECIMAL_COMMA.sub(".", text) if text.count(",") == 1 else text for text in found]
    whole = " or ".join(found)
    found = [part.strip() for text in found for part in _OR.split(text) if part and part.strip()] or found
    terms = [same_terms(gold.rpartition("=")[2], text.rpartition("=")[2]) for text in found]
    if False in terms or all(terms):
        return Score(all(terms))
    value, question = _number(gold), question_of(prompt or "")
    numeric = value is not None or _FRACTION.fullmatch(gold)
    if numeric and all(_is_unfinished(text) or _is_unsolved(text, question) for text in found):
        return Score(0.0)
    if value is not None and None not in (numbers := set(map(_quantity, found))):
        return Score(numbers == {value})
    if all(_repeats(text, question, gold) for text in found):
        return Score(0.0)
    verdict = _pool.check(gold, found, whole)
    return verdict if isinstance(verdict, Failure | Score) else Score(verdict)


def _bare(text: str) -> str:
    """Write number words as digits, and remove math delimiters and currency signs."""
    text = re.sub(r"\\?\$|[€£]|(?<!\\)\\[()\[\]]", "", text).replace("–", "-")
    return _UPRIGHT.sub(r" \1", re.sub(r"\\text\{ *\}|\\mathrm\{([ei])\}", r" \1", in_digits(text))).strip("* \n\t\r")


def _is_unfinished(text: str) -> bool:
    result = re.split(r"=(?![^{}]*\}|$)|\\approx", text)[-1]
    return bool(_OPERATION.search(_TEXT.sub("", split_label(result.strip())[0])))


def _is_unsolved(text: str, question: str) -> bool:
    """Whether the answer is an unsolved equation such as 2x = 7, which math-verify would read as 7.

    It counts as solved if the question itself names the left side.
    """
    left, *others = text.split("=")
    if len(others) != 1 or len(left) > 100 or _plain(left) in _plain(question):
        return False
    return bool(_ONE_UNKNOWN.fullmatch(_NAMES.sub("", _TEXT.sub("", left)).replace(r"\sqrt", "√").strip()))


def _repeats(text: str, question: str, gold: str) -> bool:
    """Whether the answer only copies a formula from the question, which for "Simplify ..." equals the gold answer."""
    formula = _plain(text)
    if len(formula) < 6 or formula in _plain(gold) or _FRACTION.fullmatch(text):  # it may be there by chance
        return False
    return formula in map(_plain, re.split(r"\$+|\\[()\[\]]", question))


def _plain(latex: str) -> str:
    return re.sub(r"\\left|\\right|\\displaystyle|(?<=\\)[dt](?=frac)|[\s{}]", "", latex).rstrip(".,?")


def _quantity(text: str) -> Decimal | None:
    """Read the number in an answer such as "x = 7 dollars"."""
    value, label = split_label(_ASSIGNMENT.sub("", text).strip())
    return _number(value) if labels_agree("", label) else None


def _spelling(text: str) -> str:
    """Normalise a text for literal comparison. Words are put in lower case, while variables keep their case."""
    words = _TEXT.sub(r"\1", text)
    return " ".join((words.lower() if re.fullmatch(r"(?i)[a-z ]{3,}|no", words) else text).split())


def _number(text: str) -> Decimal | None:
    text = re.sub(r"\{,\}|,\\!\s?|\\,", ",", text).strip()
    text = _SCIENTIFIC.sub(lambda power: f"e{power[1] or power[2].translate(_SUPERSCRIPTS)}", text)
    if not _DECIMAL.fullmatch(text):
        return None
    number = Decimal(text.replace(",", ""))
    if len(number.as_tuple().digits) in (16, 17) and number != number.to_integral_value():
        number = Context(prec=14).plus(number)  # a float's noise, as in 0.30000000000000004
    return number
