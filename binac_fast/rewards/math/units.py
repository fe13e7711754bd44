"""The words after a value, such as a unit. math-verify would drop them unread, and variables such as h with them."""

import re
from collections import Counter

from binac_fast.rewards.cues import UNSPACED

_UNITS = (
    *("mm|millimet(?:er|re)s?", "cm|centimet(?:er|re)s?", "m|met(?:er|re)s?", "km|kilomet(?:er|re)s?"),
    *("in|inch(?:es)?", "ft|foot|feet", "yd|yards?", "mi|miles?", "dm", "sq", "cu", "mph"),
    *("mg|milligrams?", "g|grams?", "kg|kilograms?", "oz|ounces?", "lbs?|pounds?", "USD|dollars?"),
    *("m[lL]|millilit(?:er|re)s?", "[lL]|lit(?:er|re)s?", "gal|gallons?", "deg|degrees?", "[ap]m|[AP]M"),
    *("s|secs?|seconds?", "mins?|minutes?", "h|hrs?|hours?", "days?", "yrs?|years?", "increase", "decrease"),
)
_UNIT = rf"(?:{'|'.join(_UNITS)})(?![A-Za-z])"
UNITS_IN_PROSE = rf"(?: ?(?:square |cubic |per |/)?(?!in\b){_UNIT}(?:\^\d|[²³])?){{1,4}}"
_TEXT = r"\\(?:text[a-z]*|mathrm|mbox) ?\{(?:[^{}]|\{[^{}]*\})*\}"
_GAP = r"(?:[ ~]|\\[,;:! ])"
_WORD = r"(?!(?:arc)?(?:sin|cos|tan|cot|sec(?= ?[(a-z])|csc|log|exp|sqrt|theta|alpha|beta)h?\b)[A-Za-z]{3,}\b"
_VALUE = r"(?:.*?(?:[\d})\]%°]|\\pi|\\circ|[a-z](?=(?: |\\,)?\\(?:text|mathrm)\{)))"
_LONG_UNIT = rf"(?=[A-Za-z]{{2}})(?!mg){_UNIT}"
# Outside \text{}, a letter is a unit only alone after a plain number, and a word is a label only after a space.
_LABELLED = re.compile(
    rf"([-\d.,/]*[\d.](?={_GAP}*/?{_UNIT}(?!.* [A-Za-z]\b|.*/(?!{_UNIT})))|.*?(?:°|\\circ\}}?)(?= ?[CF]$)"
    rf"|{_VALUE}(?={_GAP}*(?:{_TEXT}|{_LONG_UNIT}|[{UNSPACED}])|{_GAP}+{_WORD}))"
    rf"((?:{_GAP}|{_TEXT}|\\cdot|\^ ?\{{?-?\d\}}?|[A-Za-z\d/.·²³{UNSPACED}])++)"
)
_CERTAIN = re.compile(rf"\\|[A-Za-z]{{4}}|^ ?[CF]$|[{UNSPACED}]|^ +{_UNIT}|^{_LONG_UNIT}")
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_SPELLINGS = {r"\\[a-z]+|\.(?!\d)": "", "²| squared": "^2", "³| cubed": "^3", "/": " per ", "mph": "mi per h"}


def split_label(latex: str) -> tuple[str, str]:
    """Split an answer into its value and its label, which is the unit or other words after the value."""
    match = _LABELLED.fullmatch(latex) if len(latex) < 500 else None
    return (match[1], match[2]) if match else (latex, "")


def labels_agree(gold: str, answer: str) -> bool:
    """Whether two labels mean the same.

    Either side may lack its label, unless the other's holds a number, or the gold one may be a variable, as in 2m.
    """
    wanted, given = _meaning(gold), _meaning(answer)
    if wanted and given:
        fewer, more = sorted((set(wanted.items()), set(given.items())), key=len)  # "5 cm long" only adds a word
        return fewer <= more and all(len(word) > 1 and word not in _UNITS and n == 1 for word, n in more - fewer)
    return not any(map(str.isdecimal, wanted | given)) and (not wanted or bool(_CERTAIN.search(gold)))


def _meaning(label: str) -> Counter[str]:
    """Map each unit or word of a label to its power, so that "m/s" has 1 for metres and -1 for seconds."""
    for pattern, replacement in _SPELLINGS.items():
        label = re.sub(pattern, replacement, label)
    powers: Counter[str] = Counter()
    sign = factor = 1
    for word, power in re.findall(r"([^\W\d]+(?:(?<=_)\d)?|\d+)[} ]*(?:\^[{ ]*(-?\d))?", label):
        word = word.lower() if len(word) > 3 else word
        if word == "per":
            sign = -1
        elif word not in _POWERS:
            name = next((unit for unit in _UNITS if re.fullmatch(unit, word)), re.sub(r"(?<=\w{3})s$", "", word))
            powers[name] += sign * factor * int(power or 1)
        factor = _POWERS.get(word, 1)
    return powers
