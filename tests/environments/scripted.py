"""A policy whose replies are a function of the conversation, and whose tokens are characters."""

from dataclasses import replace

from binac_fast.engine.ranks import World
from binac_fast.methods._episodes import Limits, Player
from binac_fast.methods.nlac import Nlac
from binac_fast.model.chat import Context
from binac_fast.rewards.grading import Assessor
from binac_fast.runs.settings import make_config
from binac_fast.tasks import Task
from binac_fast.types import Reply

LIMITS = Limits(turns=30, action_tokens=200, observation_tokens=200, history_tokens=2000)


class Scripted:
    def __init__(self, script):
        self.script, self.seen = script, []

    def sample(self, conversations, adapter, max_tokens, temperature):
        self.seen += [(adapter, messages) for messages in conversations]
        return [self.write(messages, self.script(messages, adapter), adapter) for messages in conversations]

    def write(self, messages, text, adapter):
        return Reply(messages, Context((), 0), [*map(ord, text), 0], text, adapter)

    def move(self, reply, messages):
        return replace(reply, messages=messages)

    def score(self, replies, adapter):
        self.seen += [(adapter, reply.messages) for reply in replies]
        return [[-1.0] * len(reply.ids) for reply in replies]

    def length(self, text):
        return len(text) if isinstance(text, str) else sum(len(turn["content"]) for turn in text)

    def shorten(self, text, limit):
        return text[:limit]


def in_order(*actions):
    """The actions one after another, and the last from then on."""
    remaining = list(actions)
    return lambda *_: remaining.pop(0) if len(remaining) > 1 else remaining[0]


def player(script, complete=None, task=None, **limits):
    config = make_config({"method": "nlac", "device": "cpu"})
    method = Nlac(config, Scripted(script), Assessor(config, task or Task([], []), complete), World())
    return Player(method, replace(LIMITS, **limits))


def play(problem, *actions, **options):
    return player(in_order(*actions), **options).play([problem], 1.0, training=True)[0]


def observations(episode):
    return [transition.observation for transition in episode.transitions]
