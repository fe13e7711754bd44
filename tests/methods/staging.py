"""A method on a tiny model, with rewards and reply lengths that a test decides."""

import random
from dataclasses import replace

import pytest

import binac_fast
from binac_fast.engine.ranks import World
from binac_fast.rewards.grading import Assessor
from binac_fast.runs.folder import read_log
from binac_fast.runs.settings import make_config
from binac_fast.tasks import Task
from tests.tiny import CONTROLS, relative_error, twin_grads


class Staged:
    """An engine whose replies are random tokens of the given lengths. One of `max_tokens` is cut off."""

    def __init__(self, engine, lengths):
        self.engine, self.lengths, self.rng = engine, iter(lengths), random.Random(0)

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def sample(self, conversations, adapter, max_tokens, temperature):
        replies = []
        for reply in self.engine.sample(conversations, adapter, max_tokens, temperature):
            length = next(self.lengths)
            ids = self.rng.choices(range(len(CONTROLS), len(self.chat.tokenizer)), k=length)
            if length < max_tokens:
                ids[-1] = self.chat.tokenizer.eos_token_id
            replies.append(replace(reply, ids=ids, text=self.chat.decode(ids), cut_off=length == max_tokens))
        return [replace(reply, logp=logp) for reply, logp in zip(replies, self.score(replies, adapter), strict=True)]


def scripted(rewards):
    """A reward function that hands out these rewards in order."""
    remaining = iter(rewards)

    def reward(completions, **_):
        return [next(remaining) for _ in completions]

    return reward


def make_method(kind, policy, reward, /, *, train=(), test=(), diagnose=None, judge=None, **settings):
    config = make_config({"method": kind.__name__.lower(), "device": "cpu"} | settings)
    return kind(config, policy, Assessor(config, Task(list(train), list(test), reward, diagnose), judge), World())


def descend(engine, update, rate):
    """A step like Adam's first, after which the update is off-policy and some of its ratios are clipped."""
    adapter = engine.adapters[update.adapter]
    engine.backward(update)
    adapter.weights.sub_(rate * adapter.grad.sign())
    adapter.refresh()


def assert_same_update(engine, update, twin, loss):
    """`loss` was computed on the twin, and is already normalised."""
    twin.zero_grad()
    loss.backward()
    adapter, sums = engine.adapters[update.adapter], engine.backward(update)
    assert sums["loss"] / update.normaliser == pytest.approx(loss.item(), rel=1e-4, abs=1e-5)
    theirs = twin_grads(twin)
    for name, grad in adapter.tensors(grad=True).items():
        assert relative_error(grad / update.normaliser, theirs[name]) < 1e-3, name
    return sums


def assert_resumes_exactly(settings, out):
    """4 steps against 2, a resume and 2 more. Returns the whole run."""

    def outcome(run):
        metrics = [{name: value for name, value in line.items() if "time" not in name} for line in run.metrics]
        samples = [line for line in read_log(run.path, "samples") if line["split"] == "train"]
        return metrics, samples, [path.read_bytes() for path in run.path.glob("adapters/actor/*.safetensors")]

    whole = binac_fast.train(quiet=True, **settings | {"out": out / "whole", "steps": 4})
    binac_fast.train(quiet=True, **settings | {"out": out / "halves", "steps": 2})
    halves = binac_fast.train(quiet=True, out=out / "halves", resume=True, steps=4, device="cpu")
    assert outcome(halves) == outcome(whole)
    assert all(line["grad_norm"] > 0 for line in whole.metrics)
    return whole
