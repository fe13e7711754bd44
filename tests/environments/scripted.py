"""A policy whose replies are a function of the conversation, and whose tokens are characters."""

from binac_fast.methods.episodes import episodes_of
from binac_fast.methods.grpo.method import Grpo
from tests.methods.staging import Policy, stage, written

LIMITS = {"max_turns": 30, "max_new_tokens": 200, "max_observation_tokens": 200, "max_history_tokens": 2000}


class Scripted(Policy):
    def __init__(self, script):
        super().__init__()
        self.script, self.seen = script, []

    def reply(self, messages, adapter, params):
        self.seen.append((adapter, messages))
        return written(self.engine, messages, self.script(messages, adapter), adapter)

    def score(self, replies, adapter):
        self.seen += [(adapter, reply.messages) for reply in replies]
        return [[-1.0] * len(reply.ids) for reply in replies]


def in_order(*actions):
    """The actions one after another, and the last from then on."""
    remaining = list(actions)
    return lambda *_: remaining.pop(0) if len(remaining) > 1 else remaining[0]


def play_all(problems, script, **settings):
    """An episode of each problem, and the step's errors."""
    result = stage(Grpo, Scripted(script), **LIMITS | settings).evaluate(problems)
    return episodes_of(result.trees), result.errors


def play(problem, *actions, **settings):
    (episode,), _ = play_all([problem], in_order(*actions), **settings)
    return episode


def success(episode):
    return episode.turns[-1].correct


def observations(episode):
    return [turn.observation for turn in episode.turns if turn.reward is not None]
