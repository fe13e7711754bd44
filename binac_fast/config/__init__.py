"""The settings, and the files that hold them."""

from binac_fast.config.base import MOST_REPLIES, Config
from binac_fast.config.code import short_name
from binac_fast.config.fields import (
    Count,
    Length,
    NonNegative,
    Positive,
    Size,
    expanded,
    flag,
    marked,
    marks_of,
    setting,
    starting_adapter,
)
from binac_fast.config.file import read_settings
from binac_fast.config.objects import NO_OBJECTS, Objects

__all__ = [
    "MOST_REPLIES",
    "NO_OBJECTS",
    "Config",
    "Count",
    "Length",
    "NonNegative",
    "Objects",
    "Positive",
    "Size",
    "expanded",
    "flag",
    "marked",
    "marks_of",
    "read_settings",
    "setting",
    "short_name",
    "starting_adapter",
]
