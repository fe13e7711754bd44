"""Rewriting a reply so that the graders need only English patterns.

Words that mark, deny or hedge an answer are translated, and words that change a number become digits.
"""

import re
from decimal import Decimal

# Scripts that set no space between a word and a number: Thai, kana, Chinese characters and Hangul.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Other letters that are no variables: accented Latin, Cyrillic, Hebrew, Arabic and the Indic scripts.
LETTERS = "A-Za-zÀ-ÖØ-öø-ɏ\u0400-\u06ff\u0900-\u0dff\u1e00-\u1eff"

_WIDE = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3000: " "}
_STOPS = str.maketrans({"。": ". ", "，": ", ", "、": ", ", "！": "! ", "？": "? ", "；": "; ", "【": "(", "】": ")"})
_ANSWER = (
    "antwort|lösung|ergebnis|réponse|respuesta|resposta|risposta|antwoord|svar|odpowiedź|cevap|jawaban(?:nya)?"
    "|đáp án|ответ|відповідь|उत्तर|الإجابة|الجواب"
)
_FINAL = r"(?: (?:finale?|correcte?|corre[ct]?ta|giusta|đúng))?"
_IS = "ist|lautet|est|es|é|è|is|är|to|adalah|là|—"
_CUES = {
    rf"\b(?:{_ANSWER}){_FINAL}[* ]{{0,3}}(?::|(?:{_IS})(?: la)?(?!\w))": " answer is ",
    r"不是|不为|不等于|不选|\b(?:nicht|n'est pas|no es|não é|non è|не)(?= )": " is not ",
    r"(?:答案|正确选项|答え|正解|정답|คำตอบ)[* ]{0,3}(?:应该?|就)?(?:[是为為は은选:]|คือ):?": " answer is ",
    r"[答답]:|选择?(?= ?\(?(?-i:[A-J])(?![A-Za-z\d]))": " answer is ",
    r"或者?是?|还是|または|또는|\b(?:oder|ou|oppure|или)\b|(?<=[A-Z\d)]) o (?=[A-Z\d(])": " or ",
    r"因为|\b(?:weil|parce que|porque|perché)\b": " because ",
    r"(?<![于但])是|等于": " is ",
    r"大于|多于": " more than ",
    r"小于|少于": " less than ",
    r"(?<=[A-J])[和与](?=[A-J])|\b(?:und|et)\b": " and ",
}
_SCALES = {
    "hundredths?": -2,
    "thousandths?": -3,
    "hundred|百(?!分)": 2,
    r"thousand|tausend|mille|тысяч\w*|千(?![克米瓦卡焦帕])|천": 3,
    "[万萬만]": 4,
    "lakhs?": 5,
    r"mill?i?[oó]n(?:s|en|es|[ei])?|milh[ãõ]\w+|миллион\w*|млн": 6,
    "crores?": 7,
    "[亿億억]": 8,
    r"billions?|bn|mill?iard\w*|миллиард\w*|млрд": 9,
    "trillions?|兆(?![字瓦帕赫焦])": 12,
    "quadrillions?": 15,
}
_SCALE = rf"(?:{'|'.join(_SCALES)})(?![-{LETTERS}])"
_OPENING = r"(?:[ ~]|\\[,; ])*+(\\(?:text[a-z]*|mathrm|mbox)\{ ?)?"
_SCALED = re.compile(rf"(?<![\d,.])(\d[\d,]{{0,30}}(?:\.\d+)?){_OPENING}((?:{_SCALE} ?){{1,3}})", re.I)
_PARTS = "hal(?:f|ve) third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth"
_PARTS += " fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
_OPERATORS = {
    r"(?:\b(?:negative|minus|moins|menos|минус) |[负負]|マイナス|마이너스 ?)(?=\\?\$?\d)": " -",
    r"(?<![\d.,])(\d[\d.,]{0,30}(?: degrees?|°)?) below zero\b": r" -\1",
    **{rf"\broot (?:of )?{word}\b": f"root {n}" for word, n in {"two": 2, "three": 3, "five": 5, "six": 6}.items()},
    r"(?:\bsquare root (?:of )?|(?<=\d) root |根号)(?=\d)": "√",
    r"\bhalf of (?=\d)": "1/2*",
    r"\btwice (?=\d)": "2*",
    r"(?<=\d) and a half\b": ".5",
    r"(?<=\d) and a quarter\b": ".25",
    r"(?<=\d) squared\b": "^2",
    r"(?<=\d) cubed\b": "^3",
    r"(?<=\d) factorial\b": "!",
    r"(?<=\d) ?(?:percent\b|\\text\{ ?percent\})": "%",
}
for _n, _part in enumerate(_PARTS.split(), 2):  # "3 fourths" and "1 third of it", but not "3 fourth graders"
    _OPERATORS[rf"(?<=\d)-?{_OPENING}{_part}(?:s\b|\b(?!-| (?!of)\w))"] = rf"/{_n} \1"


def narrow(text: str) -> str:
    """Replace full-width digits, letters and punctuation by their ASCII forms."""
    return text.translate(_STOPS).translate(_WIDE)


def in_digits(text: str) -> str:
    """Write number words as digits and signs, so that "negative 2 million" becomes -2000000."""
    for pattern, sign in _OPERATORS.items():
        text = re.sub(pattern, sign, text, flags=re.I)
    return _SCALED.sub(_scaled, text)


def _scaled(match: re.Match[str]) -> str:
    words = re.findall(_SCALE, match[3], re.I)
    power = sum(next(n for scale, n in _SCALES.items() if re.fullmatch(scale, word, re.I)) for word in words)
    return f"{Decimal(match[1].replace(',', '')).scaleb(power):f} {match[2] or ''}"


def with_english_cues(text: str) -> str:
    text = in_digits(narrow(text))
    for pattern, english in _CUES.items():
        text = re.sub(pattern, english, text, flags=re.I)
    return re.sub(" {2,}", " ", re.sub(f"[{UNSPACED}]+", r" \g<0> ", text))
