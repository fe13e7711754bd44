"""Calling a user's environment: its faults become one-line errors, and its questions to a model are batched."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real

from binac_fast.environments.environment import Environment, Outcome
from binac_fast.errors import UserError
from binac_fast.problem import Messages, Problem
from binac_fast.rewards import Complete
from binac_fast.rewards.calling import describe
from binac_fast.rewards.columns import ends_in_thought, final_text
from binac_fast.rewards.score import Failure, errors_of


@contextmanager
def blaming(kind: type) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"environment {kind.__name__} raised {describe(error)}") from error


class Session:
    """One episode's environment."""

    def __init__(self, kind: type[Environment]) -> None:
        self.kind = kind
        with blaming(kind):
            self.environment = kind()

    def reset(self, problem: Problem) -> str:
        with blaming(self.kind):
            opening = self.environment.reset(problem)
        if not isinstance(opening, str | None):
            raise UserError(f"{self.kind.__name__}.reset must return a str or None, not {type(opening).__name__}")
        return opening or ""

    def step(self, action: str) -> Generator[Messages, str, Outcome]:
        with blaming(self.kind):
            result = self.environment.step(action)
            outcome = (yield from result) if isinstance(result, Generator) else result
        name = f"{self.kind.__name__}.step"
        if not isinstance(outcome, Outcome):
            raise UserError(f"{name} must return an Outcome, not {type(outcome).__name__}")
        if not isinstance(outcome.observation, str):
            raise UserError(f"{name} gave an observation of type {type(outcome.observation).__name__}, not str")
        if not isinstance(outcome.reward, Real) or not math.isfinite(outcome.reward):
            raise UserError(f"{name} gave the reward {outcome.reward!r:.40}; expected a finite number")
        return outcome

    def close(self) -> None:
        with blaming(self.kind):
            self.environment.close()


def step_together(sessions: Sequence[Session], actions: Sequence[str], complete: Complete) -> list[Outcome | Failure]:
    """A Failure where the model that an environment asked gave no reply."""
    steps = [session.step(action) for session, action in zip(sessions, actions, strict=True)]
    outcomes: dict[int, Outcome | Failure] = {}
    answers: dict[int, str | None] = dict.fromkeys(range(len(steps)))
    while answers:
        questions = {}
        for index, answer in answers.items():
            try:
                questions[index] = next(steps[index]) if answer is None else steps[index].send(answer)
            except StopIteration as stop:
                outcomes[index] = stop.value
        for index, question in questions.items():
            if not _is_conversation(question):
                raise UserError(f"{sessions[index].kind.__name__}.step must yield a list of role and content dicts")
        replies, answers = complete(list(questions.values())) if questions else [], {}
        for place, (index, reply) in enumerate(zip(questions, replies, strict=True)):
            if reply is None:
                outcomes[index] = Failure(errors_of(replies).get(place, "the environment's model gave no reply"))
            elif ends_in_thought(reply):
                outcomes[index] = Failure("the environment's model was cut off in a thought; raise --judge-max-tokens")
            else:
                answers[index] = final_text(reply)
    return [outcomes[index] for index in range(len(steps))]


def _is_conversation(value: object) -> bool:
    turns = value if isinstance(value, list) and value else [None]
    return all(isinstance(t, dict) and all(isinstance(t.get(k), str) for k in ("role", "content")) for t in turns)
