"""The scores and failures that graders return."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Score(float):
    """A reward that any trainer can use as a number, with what else the grader knows."""

    parsed: bool  # False: the reply holds no answer that the grader could find
    feedback: str
    error: str  # why the grader gave up on this reply; the score stands, and the run counts an error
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
    """A grader gave no result, for a reason that is not the reply's fault."""

    reason: str


class Results(list[T | None]):
    """A list with None for each failure, as TRL expects, and the reasons in `errors` by index."""

    def __init__(self, items: Iterable[T | Failure | None] = ()) -> None:
        items = list(items)
        super().__init__(None if isinstance(item, Failure) else item for item in items)
        self.errors = {i: item.reason for i, item in enumerate(items) if isinstance(item, Failure)}
        if self.errors:
            for watch in tuple(_open_watches):
                watch.failed.append(self)


class FailureWatch:
    """A context manager that recovers the failures of the graders that a user's reward function calls.

    Such a function returns a list of its own, in which a failure and "does not apply" are both None. It may call a
    grader on its own threads and with texts of its own, so neither an argument nor a context variable would reach
    the grader. A watch therefore sees every failure in the process while it is open.
    """

    def __init__(self) -> None:
        self.failed: list[Results[Any]] = []

    def __enter__(self) -> Self:
        _open_watches.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _open_watches.remove(self)

    @property
    def first_reason(self) -> str:
        return next(iter(self.failed[0].errors.values()))

    def reasons(self, scores: Sequence[Score | None]) -> dict[int, str]:
        """Match the failures to the function's scores by index. If they do not line up, every None counts as one."""
        missing = [i for i, score in enumerate(scores) if score is None]
        if all(len(results) == len(scores) for results in self.failed):
            errors = {i: reason for results in self.failed for i, reason in results.errors.items()}
            if not missing or errors.keys() <= set(missing):
                return errors
        return dict.fromkeys(missing, self.first_reason)


_open_watches: set[FailureWatch] = set()


def with_failures(results: Sequence[T | None]) -> list[T | Failure | None]:
    """Undo `Results`: put a Failure back in place of each None that stands for one."""
    errors = results.errors if isinstance(results, Results) else {}
    return [Failure(errors[index]) if index in errors else result for index, result in enumerate(results)]


def encodable(text: str) -> str:
    """Replace each lone surrogate by "?", since no tokeniser, request or log can take one."""
    return text.encode(errors="replace").decode()
