"""The multiple-choice grader."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from binac_fast.rewards.columns import Texts, rows
from binac_fast.rewards.cues import with_english_cues
from binac_fast.rewards.math.answers import ends_inside_answer, find_boxes, without_denied_boxes
from binac_fast.rewards.score import Failure, Results, Score

_MARKUP = re.compile(r"\\(?:text[a-z]*|math[a-z]*)\b|\\[()\[\] ,]|[*_`${}\"“”]|'(?=[A-Z]')|(?<='[A-Z])'")
_MARKER = re.compile(
    r"\b(?:answer(?: to th(?:e|is) (?:question|problem))?|(?:correct|best|right|my) (?:option|choice))"
    r"(?: ?(?:is|would be|should be|must be)\b:?| ?[:=]| - )"
    r"|\\boxed|<answer>|\bI (?:choose|pick|select)\b",
    re.I,
)
# A capital alone, unless it starts a sentence as a word ("A force", "I think"); a small letter only if set apart.
_LETTER = (
    r"(?:(?i:option|choice|letter) )?[(\[]?(?<![\w'’])"
    r"((?![AI] (?!(?:or|and|is|because|since|as|given|based|here|which|due|in|for)\b)[a-z])"
    r"[A-Z](?![\w'’]|\.[a-z]|-\w)"
    r"|[a-j](?=[)\]]|\.?(?:$|\n|</)))[)\]]?"
)
_HEDGE = r"(?i:or|maybe|perhaps|possibly|alternatively)"
_REJECTION = re.compile(
    rf"\s*{_LETTER} (?:is (?:wrong|incorrect)|(?:is not|isn't|cannot be|can't be) (?:the )?(?:correct|right|answer))\b"
)
_FIRST = re.compile(rf"\s*(?:(?i:either|both|probably|clearly|therefore|likely) )?{_LETTER}")
_NEXT = re.compile(
    r"(?!(?<=\)) [A-Za-z]\b(?!\)))"  # in "D) A and B" the option's text follows
    rf"(?:[\s,;/&|(]|\\boxed|and\b)+{_LETTER}(?=[^\w\n]*(?:$|\n|\\boxed|and\b|{_HEDGE}\b|[A-Z]\b))"
)
_ALTERNATIVE = re.compile(rf"\b{_HEDGE},? (?:it is |it's |\\boxed ?)?{_LETTER}")
# Letters in an option's own text, as in "B. vitamin A or C", and the options listed again, as in "A) iron B) lead".
_PAIR = re.compile(rf"^([.):] (?:(?!\b{_HEDGE}\b)[^\n.])*?)\b[A-Z] or [A-Z]\b")
_LISTING = re.compile(r"\s*\(?A[.)] [^\n]*?(?:[\n,] ?\(?B[.)]| \(?B\)) ", re.I)
_DENIAL = re.compile(r"(?:\b(?:not|neither|unlike|than)|n't) (?:be |options? )?(?:\(?[A-Z]\b\)?,? ?(?:or )?)+")
_OPTION_LINE = re.compile(r"^ ?\(?([A-Z](?=[).:])|[a-j](?=[).]))[).:](?: |$)", re.M)
# "The cause is: C. Iron deficiency", but not "The options are: A. ..." or "It is E. coli".
_LEAD_IN = re.compile(
    r"(?<!options )(?<!choices )\b(?:is|are|was|be|[Tt]herefore|[Tt]hus|[Hh]ence|So)"
    r"(?::\s+|\s+(?![A-J]\. [a-z]))(?=(?:[Oo]ption )?\(?[A-J][.):] )"
)
_DOUBT = re.compile(r"\b(?:not|wrong|incorrect|false|eliminate|exclude|rule[ds]? out|consider|check)\b|n't", re.I)
# What follows a variable, as in E = h f, and never a choice's letter.
_FORMULA = re.compile(
    r"(?:\\math[a-z]+|[\s{])*[A-Za-z][\s}]*"
    r"(?:[=_^<>+≈∝'\d]|- ?\w\b|/ ?[a-z\d]|\(\w\)|[a-z]\b|\\(?!text|math|q?quad|boxed)[A-Za-z])"
)
_CONCLUSION = re.compile(
    rf"(?:\b(?:is|it's|It's|so|matches|corresponds to)|^|(?:[À-ɏͰ-ӿ]\w*):) ?{_LETTER}(?:\.?$|(?=,? {_HEDGE}\b))"
    rf"|{_LETTER} is (?:the )?(?:correct|right|best)\b"
)
_NEAR = 200  # characters after a marker


def choice_reward(completions: Texts, answer: Sequence[str | None], **_: Any) -> Results[Score]:
    """1 where a reply chooses the gold letter and no other, else 0."""
    return Results(_grade(*row) for row in rows(completions, answer=answer))


def _grade(reply: str, answer: Any) -> Score | Failure | None:
    if answer is None:
        return None
    gold = str(answer).strip(" ().").upper()
    if not re.fullmatch("[A-Z]", gold):
        return Failure(f"the gold answer {answer!r} is not a letter")
    letters = {letter.upper() for letter in _choices(without_denied_boxes(reply))}
    return Score(letters == {gold}, parsed=bool(letters))


def _choices(reply: str) -> list[str]:
    """Find the letters of the last marked answer. Without a mark, find those that open or conclude the reply."""
    if ends_inside_answer(reply):
        return []
    text = re.sub(r"[ \t\r]+", " ", _MARKUP.sub(" ", with_english_cues(_without_formulas(reply)))).strip()
    text = re.sub(r"(?<=\n) ?[-•] (?=\(?[A-J][.)] )|(?<=[(\[\n]) | (?=[)\].,:\n])", "", text)
    letters: list[str] = []
    end = len(text)
    for marker in reversed(list(_MARKER.finditer(text))):
        if letters and re.search(rf"\b(?!{_HEDGE}\b|and\b|[Tt]he\b)\w\w", text[marker.end() : end]):
            break  # prose stands between the two answers, so the later one corrects the earlier
        stated = text[marker.end() : marker.end() + _NEAR]
        # With no other conclusion, "Answer: C is incorrect" answers a question such as "Which is incorrect?".
        letters += [] if _REJECTION.match(stated) and _CONCLUSION.search(stated) else _listed(stated)
        end = marker.start()
    if letters:
        return letters
    last_line = text[-_NEAR:].rpartition("\n")[2]
    options = _OPTION_LINE.findall(text)
    opening = [] if _REJECTION.match(text) else _listed(text[:_NEAR])
    if len(options) > 1 and _OPTION_LINE.fullmatch(last_line) and ord(options[-1]) == ord(options[-2]) + 1:
        return options  # a list that was cut off at its next label
    if conclusions := [first or second for first, second in _CONCLUSION.findall(last_line)]:
        return conclusions + _ALTERNATIVE.findall(last_line) + opening * (not options)
    if named := _named_option(text):
        return named + opening * (len(options) < 2)
    return opening + options if opening else []


def _without_formulas(reply: str) -> str:
    """Remove boxed formulas, so that the E of a boxed "E = h f" is not read as a choice."""
    for start, end, content in reversed(find_boxes(reply)):
        if _FORMULA.match(content):
            reply = f"{reply[:start]}a formula{reply[end:]}"
    return reply


def _named_option(text: str) -> list[str]:
    """Find an option that the reply concludes with, as in "The cause is: C. Iron", and any listed right below it."""
    lead_ins, lines = list(_LEAD_IN.finditer(text)), list(_OPTION_LINE.finditer(text))
    if lead_ins and not _REJECTION.match(stated := text[lead_ins[-1].end() :]):
        following = takewhile(bool, map(_OPTION_LINE.match, filter(None, stated.split("\n")[1:])))
        return _listed(stated[:_NEAR]) + [line[1] for line in following if line]
    if len(lines) != 1 or lines[0][1] not in "BCDEFGHIJ":  # a lone A may start a list
        return []
    before, stated = text[: lines[0].start()].rstrip().rpartition("\n")[2], text[lines[0].start() :]
    concludes = before.endswith(":") or "\n" not in stated
    return _listed(stated[:_NEAR]) if concludes and not _DOUBT.search(before + stated.partition("\n")[0]) else []


def _listed(text: str) -> list[str]:
    """Return the letter that starts the text, and any alternatives to it, as in "A or B"."""
    match = _FIRST.match(text)
    if not match:
        return []
    rest = _PAIR.sub(r"\1", text[match.end(1) :].partition("\n\n")[0])
    letters = _ALTERNATIVE.findall(_DENIAL.sub("", rest)) + ["B"] * bool(_LISTING.match(text))
    while match:
        letters.append(match[1])
        match = _NEXT.match(text, match.end())
    return letters
