"""What graders return."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Score(float):
    """A reward that any trainer can use as a number, with what else the grader knows."""

    parsed: bool  # False: the reply holds no answer that the grader could find
    feedback: str
    error: str  # the reply made the grader give up: it is scored, and counted as an error too
    correct: bool | None  # the function's verdict, if it states one

    def __new__(
        cls, value: float, parsed: bool = True, feedback: str = "", error: str = "", correct: bool | None = None
    ) -> Self:
        score = super().__new__(cls, value)
        score.parsed, score.feedback, score.error = parsed, feedback, error
        score.correct = None if correct is None else bool(correct)
        return score


class Verdict(str):
    """A built-in grader's feedback. It tells whether the reply is right, so Bi-NAC's critic never reads it."""


@dataclass(frozen=True)
class Failure:
    """No result, through no fault of the reply."""

    reason: str


class Results(list[T | None]):
    """A list with None for each failure, as TRL expects, and the reasons in `errors` by index."""

    def __init__(self, items: Iterable[T | Failure | None] = ()) -> None:
        items = list(items)
        super().__init__(None if isinstance(item, Failure) else item for item in items)
        self.errors = {i: item.reason for i, item in enumerate(items) if isinstance(item, Failure)}
        if self.errors:
            for failed in list(_watchers.values()):
                failed.append(self)


_watchers: dict[int, list[Results[Any]]] = {}


@contextmanager
def watching_failures() -> Iterator[list[Results[Any]]]:
    """The results with a failure that any thread makes meanwhile: a wrapper's own list has lost their reasons."""
    failed: list[Results[Any]] = []
    _watchers[id(failed)] = failed
    try:
        yield failed
    finally:
        del _watchers[id(failed)]


def with_failures(results: Sequence[T | None]) -> list[T | Failure | None]:
    errors = results.errors if isinstance(results, Results) else {}
    return [Failure(errors[index]) if index in errors else result for index, result in enumerate(results)]


def encodable(text: str) -> str:
    """With ? for each lone surrogate, which no tokeniser, request or log can take."""
    return text.encode(errors="replace").decode()
