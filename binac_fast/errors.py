"""The error that the command line shows as one line, without a traceback."""

import re
import traceback
from importlib.util import find_spec

# Control characters, the marks that reorder a line, and halves of a surrogate pair, which no stream can encode.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """Something the user can mend: a flag, a file, a model, or a run that cannot learn."""

    def __str__(self) -> str:
        return one_line(super().__str__())


class PartFailed(UserError):
    """The run's judge, critic or checker failed. `binac serve` reports this as its own error, not as a bad request."""

    def __init__(self, part: str, message: str) -> None:
        super().__init__(message)
        self.part = part

    def __reduce__(self) -> tuple[type["PartFailed"], tuple[str, str]]:
        return PartFailed, (self.part, str(self))


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """`modules` are those of the extra that are about to be imported; by default the one of its name."""
    if missing := [name for name in modules or [extra] if not find_spec(name)]:
        raise UserError(f"{purpose} needs {missing[0]}: pip install 'binac-fast[{extra}]'")


def printable(text: str) -> str:
    """Text that cannot drive a terminal. Tabs and line breaks stay."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def describe(error: BaseException) -> str:
    """An exception from a user's code on one line, with the place where it was raised."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if isinstance(error, SyntaxError) else f" ({place.filename}, line {place.lineno})"
    return " ".join(f"{type(error).__name__}: {error}{where}".split())


class Interrupted(KeyboardInterrupt):
    """A run that saved and stopped on a signal."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal
