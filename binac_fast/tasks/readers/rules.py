"""The rules by which data is read. A run keeps those that it started with, so that its problems stay the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_FIRST: ContextVar[bool] = ContextVar("first_rules", default=False)


@contextmanager
def reading_by(rules: int) -> Iterator[None]:
    token = _FIRST.set(rules == 1)
    try:
        yield
    finally:
        _FIRST.reset(token)


def first_rules() -> bool:
    """Whether they are those of version 0.1.0."""
    return _FIRST.get()
