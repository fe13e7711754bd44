"""Common units of measure. math-verify drops a unit, so that 5 cm would equal 5 m."""

import re

_UNITS = (
    *("mm|millimeters?", "cm|centimeters?", "m|meters?", "km|kilometers?"),
    *("in|inch(?:es)?", "ft|foot|feet", "yd|yards?", "mi|miles?"),
    *("mg|milligrams?", "g|grams?", "kg|kilograms?", "oz|ounces?", "lbs?|pounds?"),
    *("ml|milliliters?", "l|liters?", "gal|gallons?", "cents?", "dollars?"),
    *("s|secs?|seconds?", "mins?|minutes?", "h|hrs?|hours?", "days?", "weeks?", "months?", "years?"),
)
_LAST_WORD = re.compile(r"[\d}][\s~\\,;]*(?:\\(?:text[a-z]*|mathrm|mbox)\{[\s~]*|\s)([a-z]+)\.?\s*\}?$")


def units_differ(gold: str, answer: str) -> bool:
    """Whether both end in a known unit, and not in the same one."""
    wanted, given = _unit(gold), _unit(answer)
    return bool(wanted and given and wanted != given)


def _unit(latex: str) -> str | None:
    word = _LAST_WORD.search(latex[-60:].lower().replace("tre", "ter"))
    return next((unit for unit in _UNITS if word and re.fullmatch(unit, word[1])), None)
