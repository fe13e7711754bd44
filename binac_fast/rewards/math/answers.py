"""Finding what a reply gives as its answer to a math problem.

Every alternative that it offers is returned, so that a hedge cannot pass on one of them.
"""

import re
from itertools import pairwise

from binac_fast.rewards.cues import LETTERS, UNSPACED, narrow, with_english_cues
from binac_fast.rewards.math.units import UNITS_IN_PROSE, split_label

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACES = re.compile(_BOX.pattern + r"|\\.|[{}]", re.S)
_MARKER = re.compile(r"\banswer[* ]{0,3}(?:is\b[* ]{0,3}:?|[:=])|^(?:####|A:)(?=[^a-z\n]*$)|<answer>", re.I | re.M)
# After a box, a mark must open a sentence and lead straight to a value. An option's letter, as in (B), is none.
_LATER = re.compile(
    r"(?:^|[.!?] )(?:\W|so|thus|therefore|hence|wait|no|actually|不对|the|my|final|correct){0,16}"
    r"(?:answer[* ]*(?:is\b|:)|####(?!.*[a-z]))[\s*:]*(?=[-$\\(\[]*\d|-?[$\\(\[].*\w|[a-z] ?[-+=^])(?!.*\([A-E]\))",
    re.I | re.M,
)
_HEDGE = re.compile(r"\b(?:or|either|maybe|perhaps|possibly|alternatively)\b", re.I)
_REASON = re.compile(r"\b(?:since|because|as|which|not)\b|\((?=[A-Za-z]{2,} )")
_DENIAL = re.compile(
    r"\b(?:not|cannot|\w+n't) (?:be |equal |equal to )?[-$\\(]*\d[\d.,/]*\$?"
    r"|(?<![\d.,/])\d[\d.,/]*\$? is (?:wrong|incorrect|not (?:correct|right|the answer))\b"
)
# A denial before or after a box. "x cannot be" is left out, as it answers "Which value is not in the domain?".
_DENIED_BEFORE = re.compile(r"\banswer (?:is not|isn't|(?:cannot|can't) be):?[\s*$\\(\[]*\Z", re.I)
_DENIED_AFTER = re.compile(r"[*$\\)\]]* (?:is not|isn't|(?:cannot|can't) be) the (?:right |correct |final )?answer\b")
# Inside a sentence, as in "he must buy at least 7 packs", "at least" states a result.
BOUND = re.compile(
    r"(?:^\W*(?:text\{)?at (?:least|most)|\b(?:more|less|greater|fewer) than(?: or equal to)?)"
    r"[-$\\({}* ]{1,9}\d(?![^=]{0,60}=)"
    r"|\d\$? or (?:more|less|fewer)\b",
    re.I,
)
_CALCULATOR = re.compile(r"<<[^<>]*>>")  # GSM8K's notes, as in <<3+4=7>>7
_COPULA = re.compile(r"\b(?:is|are|equals)\b")
_SENTENCE_END = re.compile(r"(?<=[^\\][.!?])\s+(?!(?:or|maybe|perhaps|possibly|alternatively)\b)|\n", re.I)
_WORD = re.compile(rf"(?<![\\{LETTERS}])(?!sqrt|pi\b|sin|cos|tan|log|ln\b|exp\()[{LETTERS}]{{2,}}|[{UNSPACED}]+")
_TEXT = re.compile(r"\\(?:text[a-z]*|mbox|mathrm|begin|end)\{[^{}]*\}")
_NUMBER = r"(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
POWER_OF_TEN = r" ?(?:\\times|\\cdot|[x×*·]) ?10 ?(?:\^ ?[{(]? ?([-+]?\d{1,4})(?: ?[})])?|([⁻⁺]?[⁰¹²³⁴-⁹]{1,4}))"
_VALUE = re.compile(
    r"\$\$(.{1,500}?)\$\$|\\\[(.{1,500}?)\\\]|\\\((.{1,500}?)\\\)"
    r"|(?<!\\)\$(?!\d[\d,.]* [a-z]{2})((?:\\.|[^$\\]){1,500})\$(?!\d)"
    rf"|(-?\d*(?:\\sqrt\{{\d+\}}|sqrt\(\d+\)|√\d+)|-?\d+ ?(?:π|\\?pi\b)(?:/\d+)?"
    rf"|(?<![\w.])(?:-?{_NUMBER}{POWER_OF_TEN}(?! ?[-+*/^×=])|\d+(?::\d+)+(?: ?[AaPp]\.?[Mm]\b)?)"
    rf"|(?<![\w.])-?{_NUMBER} ?[<≤]=? ?[a-z] ?[<≤]=? ?-?{_NUMBER}"
    rf"|-?\\[dt]?frac\{{\d+\}}\{{\d+\}}|\(-?{_NUMBER}(?:, ?-?{_NUMBER})+\)"
    rf"|(?<![\w.])(?:[a-z] ?[<>≤≥]=? ?)?-?\$?{_NUMBER}(?: ?(?:[-+*/^×=]|\*\*) ?-?\$?{_NUMBER})*"
    rf"%?(?:{UNITS_IN_PROSE}|[A-Za-z]\b)?)",
    re.S,
)
_TAIL = 20_000  # characters searched for an answer that has no box
_NEAR = 80  # characters; alternatives stand closer together than this


def find_answers(reply: str) -> list[str]:
    """Return the last boxed or marked answer with its alternatives, or else the values in the last sentence."""
    reply = without_denied_boxes(reply.replace("−", "-"))
    if ends_inside_answer(reply):
        return []
    if boxes := find_boxes(reply):
        rest = with_english_cues(reply[boxes[-1][1] :][-_TAIL:])
        if "</answer>" in rest.partition("<answer>")[2]:
            return find_answers(rest)
        later = [found for mark in _LATER.finditer(rest) if len(found := _marked(rest[mark.end() :][:1000])) == 1]
        return later[-1] if later else [narrow(answer) for answer in _boxed(reply, boxes)]
    reply = _DENIAL.sub("not", _CALCULATOR.sub("", with_english_cues(reply[-_TAIL:])))
    answers: list[str] = []
    end = len(reply)
    for marker in reversed(list(_MARKER.finditer(reply))):
        rest = reply[marker.end() : end]
        if answers and not _joins(rest):
            break
        answers, end = _marked(rest[:1000]) + answers, marker.start()
    answers = answers or _unmarked(reply[-1000:])
    return [] if any(map(_is_open, answers)) else answers


def without_denied_boxes(reply: str) -> str:
    """Remove each box that the reply says is not the answer."""
    for start, end, _ in reversed(find_boxes(reply)):
        if _DENIED_BEFORE.search(reply, max(0, start - _NEAR), start) or _DENIED_AFTER.match(reply, end):
            reply = f"{reply[:start]}that{reply[end:]}"
    return reply


def ends_inside_answer(reply: str) -> bool:
    """Whether the reply stops inside a box or an <answer> tag, unless it was only repeating its last box."""
    boxes = find_boxes(reply)
    tail = reply[boxes[-1][1] :] if boxes else reply
    if starts := [box.end() for box in _BOX.finditer(tail)]:
        content = tail[starts[-1] :]
        return _is_open("{" + content) and not (boxes and boxes[-1][2].startswith(content.strip()))
    return not boxes and bool(re.search(r"<answer>[^<\n]*\Z", tail))


def _is_open(latex: str) -> bool:
    bare = re.sub(r"\\.", "", latex)
    return bare.count("{") > bare.count("}")


def _joins(gap: str) -> bool:
    """Whether the text between two answers offers both, rather than leading from one to the other."""
    words = with_english_cues(gap[:_NEAR])
    prose = {word.lower() for word in _WORD.findall(words)} - {"and", "the", "和"}
    return len(gap) <= _NEAR and (not prose or bool(_HEDGE.search(words)))


def find_boxes(reply: str) -> list[tuple[int, int, str]]:
    """Return the start, end and content of each closed box that contains no other box."""
    boxes: list[tuple[int, int, str]] = []
    opened = []
    for token in _BRACES.finditer(reply):
        if token[0].endswith("{") and token[0] != r"\{":
            opened.append(token)
        elif token[0] == "}" and opened:
            first = opened.pop()
            innermost = not boxes or boxes[-1][0] < first.start()
            if first[0] != "{" and innermost and (content := reply[first.end() : token.start()].strip()):
                boxes.append((first.start(), token.end(), content))
    return boxes


def _boxed(reply: str, boxes: list[tuple[int, int, str]]) -> list[str]:
    """Return the last box and its alternatives. Earlier boxes are steps of the working, or have been corrected."""
    answers = [boxes[-1][2]]
    for (start, _, _), (_, end, content) in pairwise(reversed(boxes)):
        if not _joins(reply[end:start]):
            break
        answers.append(content)
    rest = re.sub(r"^(?:\$+|\\[\])])", "", with_english_cues(reply[boxes[-1][1] :][:_NEAR]))
    return answers[::-1] + (_values(_SENTENCE_END.split(rest)[0]) if _HEDGE.match(rest.lstrip(" ,.(")) else [])


def _marked(rest: str) -> list[str]:
    rest = rest.lstrip("*: \n")
    if rest.startswith(("$$", r"\[")) and (display := _VALUE.match(rest)):
        return _values(display[0])
    sentence, *others = _SENTENCE_END.split(rest.partition("</answer>")[0].partition("\n")[0].strip())
    if others and _WORD.match(sentence) and len(sentence.split()) > 1:
        return []  # "Answer:" heads a paragraph of working
    sentence = sentence.lstrip("*! ").rstrip("*.! ")
    if not _HEDGE.search(sentence):
        sentence = _REASON.split(sentence)[0].strip("*,; ")
    if _is_formula(split_label(sentence)[0] if len(sentence.split()) <= 3 else sentence):
        return [sentence]
    return _stated(sentence) or ([sentence] if 0 < len(sentence.split()) <= 3 else [])


def _unmarked(reply: str) -> list[str]:
    sentences = [part.lstrip("* ").rstrip("*.! \r") for part in _SENTENCE_END.split(reply) if part.strip()]
    if len(sentences) == 1 and _is_formula(sentences[0]):
        return sentences
    if not _WORD.search(reply) and "=" not in reply:
        return _values(reply)
    return _stated(sentences[-1]) if sentences else []


def _is_formula(text: str) -> bool:
    empty = not text or text.endswith("{}")  # or an empty box
    return not empty and not _WORD.search(_TEXT.sub("", text)) and text.count("$") - text.count(r"\$") < 2


def _stated(sentence: str) -> list[str]:
    """Return the values that a sentence states. In "the larger of 3 and 4 is 4", that is only the one after "is"."""
    claim = sentence if _HEDGE.search(sentence) else _COPULA.split(sentence)[-1]
    return _values(claim) or _values(sentence)


def _values(text: str) -> list[str]:
    if BOUND.search(text):  # "at least 7" is not the value 7
        return [text]
    return [next(filter(None, match.groups())).strip() for match in _VALUE.finditer(text)]
