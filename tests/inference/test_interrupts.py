"""After Ctrl-C at any point of `solve`, later answers are right."""

import random
import sys
from itertools import count

import pytest

import binac_fast
from binac_fast.engine.decode import DecodeBatch
from binac_fast.rollout.loop import Loop
from tests.commands import small

WATCHED = ("binac_fast.engine", "binac_fast.rollout", "binac_fast.model.bank")


@pytest.fixture(scope="module")
def path(tiny_model, tmp_path_factory):
    settings = small(tiny_model(), tmp_path_factory.mktemp("run") / "run", steps=0, eval_size=0, task="numbers")
    return binac_fast.train(**settings, cache_tokens=2048, quiet=True).path


def prompts(number):
    """New in each trial, so that no slot holds the right values by chance."""
    return [f"{number} is the answer to {'the problem ' * length}?" for length in (1, 3)]


def answers(model, number):
    return [[turn["reply"] for turn in turns] for turns in model.solve(prompts(number))]


def solve_until(model, number, last):
    """Interrupt at the `last` of the points where Python handles signals: a call's start, and a C call's end."""
    points = count()

    def profile(frame, event, _):
        watched = event in ("call", "c_return") and frame.f_globals.get("__name__", "").startswith(WATCHED)
        if watched and frame.f_code.co_name != "<genexpr>" and next(points) == last:  # a dying generator swallows it
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        model.solve(prompts(number))
    finally:
        sys.setprofile(None)
    return next(points)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("graphs", [False, True])
def test_an_interrupt_anywhere_leaves_later_answers_right(path, monkeypatch, graphs):
    monkeypatch.setattr(DecodeBatch, "capture", lambda batch: None)
    with binac_fast.load(path, trust_run=True) as model, binac_fast.load(path, trust_run=True) as undisturbed:
        engine = model._assembly.engine
        engine.sampler.batches.use_graphs = graphs
        model.solve(prompts(98))
        points = solve_until(model, 99, None)
        for number, point in enumerate(random.Random(graphs).sample(range(points * 9 // 10), 25)):
            with pytest.raises(KeyboardInterrupt):
                solve_until(model, number, point)
            assert answers(model, number) == answers(undisturbed, number)
            assert engine.cache.room == engine.cache.capacity


def test_a_second_interrupt_during_the_clean_up_does_no_harm(path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def interrupt_twice(*_):
        patch.setattr(Loop, "settle", interrupt)
        interrupt()

    with binac_fast.load(path, trust_run=True) as model, binac_fast.load(path, trust_run=True) as undisturbed:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(model._assembly.engine.sampler, "prefill", interrupt_twice)
            model.solve(prompts(0))
        assert answers(model, 0) == answers(undisturbed, 0)
