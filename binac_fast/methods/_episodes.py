"""Playing a batch of problems to the end. A problem without an environment is an episode of one step."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from binac_fast.environments.environment import Outcome
from binac_fast.environments.session import Session, step_together
from binac_fast.types import Reply, Sample
from binac_fast.methods._base import Method
from binac_fast.methods._groups import is_right
from binac_fast.methods._templates import as_turn
from binac_fast.problem import Grade, Messages, Problem
from binac_fast.rewards.score import Failure, encodable


@dataclass(frozen=True)
class Transition:
    state: Messages
    action: str
    reward: float
    observation: str
    success: bool | None  # None: the episode goes on

    def then(self, text: str) -> Messages:
        return follow(self.state, self.action, text)


@dataclass
class Episode:
    turns: list[Sample] = field(default_factory=list)
    transitions: list[Transition] = field(default_factory=list)  # none for a turn that could not be graded
    truncated: bool = False  # ended by a limit, which counts as a loss

    @property
    def success(self) -> bool | None:
        """None if it is not over, or a grader or the environment's model failed."""
        return self.transitions[-1].success if self.transitions else None

    @property
    def reward(self) -> float:
        return sum(transition.reward for transition in self.transitions)


@dataclass(frozen=True)
class Limits:
    turns: int
    action_tokens: int  # as text, which can come to a few more than were sampled
    observation_tokens: int
    history_tokens: int  # what an episode may add to its problem


def follow(state: Messages, action: str, text: str) -> Messages:
    return [*state, {"role": "assistant", "content": action}, {"role": "user", "content": text}]


class Player:
    def __init__(self, method: Method[Any], limits: Limits) -> None:
        self.method, self.policy, self.assessor, self.limits = method, method.policy, method.assessor, limits

    def play(self, problems: Sequence[Problem], temperature: float, *, training: bool) -> list[Episode]:
        if not any(problem.environment for problem in problems):
            return self._single_turns(problems, temperature, training)
        episodes = [Episode() for _ in problems]
        room = [self.policy.length(problem.messages) + self.limits.history_tokens for problem in problems]
        with ExitStack() as stack:
            sessions = [stack.enter_context(closing(Session(p.environment))) for p in problems if p.environment]
            states = {n: self._opening(p, s) for n, (p, s) in enumerate(zip(problems, sessions, strict=True))}
            while states:
                replies = self.act(list(states.values()), temperature)
                start = time.perf_counter()
                outcomes = step_together(
                    [sessions[n] for n in states], [reply.full_text for reply in replies], self.assessor.complete
                )
                self.assessor.seconds += time.perf_counter() - start
                moves = zip(states, replies, outcomes, strict=True)
                states = {n: s for n, reply, o in moves if (s := self._record(episodes[n], reply, o, room[n]))}
        return episodes

    def act(self, states: Sequence[Messages], temperature: float) -> list[Reply]:
        return self.policy.sample(states, "actor", self.method.config.max_new_tokens, temperature)

    def action(self, reply: Reply) -> str:
        return as_turn(reply, self.policy, self.limits.action_tokens)

    def _observation(self, text: str) -> str:
        return self.policy.shorten(encodable(text), self.limits.observation_tokens)

    def _opening(self, problem: Problem, session: Session) -> Messages:
        *earlier, last = problem.messages
        parts = [last["content"], self._observation(session.reset(problem))]
        return [*earlier, last | {"content": "\n\n".join(filter(None, parts))}]

    def _record(self, episode: Episode, reply: Reply, outcome: Outcome | Failure, room: int) -> Messages | None:
        """Add a turn to the episode. Returns the next state, if there is one."""
        parent = episode.turns[-1] if episode.turns else None
        if isinstance(outcome, Failure):
            self.assessor.errors[outcome.reason] += 1
            episode.turns.append(Sample("action", reply, Grade(None, error=outcome.reason), parent))
            return None
        action, observation, reward = self.action(reply), self._observation(outcome.observation), float(outcome.reward)
        state, success = follow(reply.messages, action, observation), None
        if outcome.done:
            success = episode.reward + reward >= 1 if outcome.success is None else bool(outcome.success)
        elif len(episode.turns) + 1 == self.limits.turns or self.policy.length(state) > room:
            success, episode.truncated = False, True
        episode.turns.append(Sample("action", reply, Grade(reward, bool(success)), parent, observation))
        episode.transitions.append(Transition(reply.messages, action, reward, observation, success))
        return state if success is None else None

    def _single_turns(self, problems: Sequence[Problem], temperature: float, training: bool) -> list[Episode]:
        turns = self.method.attempt(problems, temperature)
        notes = self.method.diagnose(problems, turns, training=True) if training else [""] * len(turns)
        episodes = [Episode([turn]) for turn in turns]
        for episode, turn, note in zip(episodes, turns, notes, strict=True):
            if turn.grade and turn.grade.reward is not None and turn.grade.correct is not None:
                result = turn.grade.reward, self._observation(note), is_right(turn)
                episode.transitions.append(Transition(turn.reply.messages, self.action(turn.reply), *result))
        return episodes
