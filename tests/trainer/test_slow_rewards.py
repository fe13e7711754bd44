"""A reward's speed changes no result of a run, and an update waits for the copy of the step before it."""

import itertools
import time

from bench.inputs import random_reward
from bench.paced import ProcessorClock, paced_binac
from bench.workloads import Trees
from binac_fast.engine.scheduler import Scheduler

TREES = Trees(count=6, prompt=9, attempt=120, feedback=30, revision=120)


def two_steps(monkeypatch, delay):
    """The samples, what each call of the reward got, what each round finished, and how many ran beside a call."""
    calls, rounds, calling, overlaps = [], [], [], []

    def reward(completion_ids):
        calls.append(completion_ids)
        calling.append(True)
        delay()
        calling.clear()
        return [(score, f"w{int(3 + 100 * score)}") for score in random_reward(completion_ids)]

    with paced_binac(TREES, 2, ProcessorClock(), reward=reward) as (ours, _), monkeypatch.context() as patch:
        advance = Scheduler.advance

        def noting(scheduler, *rest):
            overlaps.extend(calling)
            result = advance(scheduler, *rest)
            rounds.append([request.seed for request in result.finished])
            return result

        patch.setattr(Scheduler, "advance", noting)
        samples = [line for _ in range(2) for line in ours.step().samples]
    return (samples, calls, rounds), len(overlaps)


def test_a_rewards_speed_changes_no_sample_call_or_round(monkeypatch):
    delays = itertools.cycle([0.06, 0, 0.004])
    instant, _ = two_steps(monkeypatch, lambda: None)
    slow, overlaps = two_steps(monkeypatch, lambda: time.sleep(next(delays)))
    assert slow == instant and overlaps
    attempts = [line for line in instant[0] if line["role"] == "attempt"]
    assert len(attempts) == 24 and all(line["diagnostics"].startswith("w") for line in attempts)


def test_an_update_waits_for_the_copy_of_the_step_before():
    with paced_binac(TREES, 1, ProcessorClock()) as (ours, _):
        actor, seen = ours.engine.adapters["actor"], []
        label = actor.label
        ours.step(before_update=lambda: seen.append(actor.label))
    assert seen == [label] != [actor.label]
