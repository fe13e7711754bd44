"""Rollouts run together, beside their slow calls, and give the same results however long those take."""

import asyncio
import random
import signal
import threading
import time
from contextlib import closing

import pytest

from binac_fast.engine.scheduler import Scheduler
from binac_fast.methods.binac.method import Binac
from binac_fast.rollout import Stream
from binac_fast.trainer.rollouts import Rollouts
from binac_fast.types import SamplingParams
from tests.methods.staging import Policy, stage
from tests.tiny import follow_up, make_engine, run, user


@pytest.fixture
def rounds(monkeypatch):
    """The seeds of the requests that each round of decoding finished, and its passes."""
    seen, advance = [], Scheduler.advance

    def noting(scheduler, *rest):
        result = advance(scheduler, *rest)
        seen.append((sorted(request.seed for request in result.finished), result.passes))
        return result

    monkeypatch.setattr(Scheduler, "advance", noting)
    return seen


def conversations(delay):
    async def one(ctx, n):
        (first,) = await ctx.generate(user(f"Question {n}?"), "actor", SamplingParams(5 + 9 * n))
        await ctx.call(time.sleep, delay(), urgent=n % 3 > 0)
        request = follow_up(f"Question {n}?", first.text, "Again.")
        second = await asyncio.gather(*(ctx.generate(request, name, SamplingParams(20)) for name in ("critic", None)))
        return [(reply.ids, reply.logp) for (reply,) in second], await ctx.logprobs(first, "critic")

    async def every(ctx):
        return await asyncio.gather(*(one(ctx, n) for n in range(6)))

    return every


def run_in_lane(engine, function, built_in):
    async def marked(ctx):
        ctx._lane.built_in = built_in
        return await function(ctx)

    return run(engine, marked)


@pytest.mark.parametrize(("backend", "built_in"), [("auto", True), ("torch", False)])
def test_no_duration_changes_a_result_or_even_a_batch(tiny_model, backend, built_in, rounds):
    rng, outcomes = random.Random(0), []
    for delay in (lambda: 0, lambda: rng.choice([0, 0.15]), lambda: 0.1):
        rounds.clear()
        engine = make_engine(tiny_model(), "reply", backend)
        outcomes.append((run_in_lane(engine, conversations(delay), built_in), list(rounds)))
    assert outcomes[1:] == [outcomes[0]] * 2


def test_a_sample_depends_on_its_place_and_not_on_the_order_of_submission(tiny_model):
    roomy, narrow = (run(make_engine(tiny_model(), "all", rows=rows), conversations(lambda: 0)) for rows in (64, 1))
    assert roomy == narrow


def test_equal_requests_in_different_places_differ(tiny_model):
    async def twice(ctx):
        return await ctx.generate(user("What?"), "actor", SamplingParams(8), 2)

    async def everywhere(ctx):
        return [await twice(ctx), await twice(ctx), *await asyncio.gather(twice(ctx), twice(ctx))]

    pairs = run(make_engine(tiny_model(), "reply"), everywhere)
    assert len({tuple(reply.ids) for pair in pairs for reply in pair}) == 8


def test_decoding_goes_on_during_a_call_that_has_the_main_thread(tiny_model):
    decoded = threading.Event()

    def grader():
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # as math-verify does; only that thread may
        return decoded.wait(60)

    async def other(ctx):
        await ctx.generate(user("What?"), "actor", SamplingParams(100))
        decoded.set()

    async def both(ctx):
        return (await asyncio.gather(ctx.call(grader, urgent=False), other(ctx)))[0]

    assert run_in_lane(make_engine(tiny_model(), "reply"), both, built_in=True)


def test_a_users_rollout_rests_while_a_call_runs_and_decoding_does_not(tiny_model, monkeypatch):
    engine, calling, seen, decoded = make_engine(tiny_model(), "reply"), [], set(), threading.Event()
    engine.chat.stop_ids, advance = (), Scheduler.advance

    def noting(scheduler, *rest):
        if (result := advance(scheduler, *rest)).finished and calling:
            decoded.set()
        return result

    def grader():
        calling.append(True)
        was_decoded = decoded.wait(60)
        time.sleep(0.05)  # time enough for the second thread to wake the other rollout, if it were to
        calling.clear()
        return was_decoded

    async def other(ctx):
        for _ in range(3):
            await ctx.generate(user("What?"), "actor", SamplingParams(5))
            seen.add((threading.current_thread(), bool(calling)))

    async def both(ctx):
        return (await asyncio.gather(ctx.call(grader, urgent=False), other(ctx)))[0]

    monkeypatch.setattr(Scheduler, "advance", noting)
    assert run(engine, both)
    assert seen == {(threading.current_thread(), False)}


def test_a_later_turn_starts_beside_an_earlier_straggler(tiny_model, rounds):
    engine = make_engine(tiny_model(), "reply")
    engine.chat.stop_ids = ()

    async def chain(ctx, *lengths):
        for adapter, length in zip(("actor", "critic"), lengths, strict=True):
            await ctx.generate(user("What?"), adapter, SamplingParams(length))

    async def both(ctx):
        await asyncio.gather(chain(ctx, 40, 5), chain(ctx, 5, 40))

    run(engine, both)
    assert sum(passes for _, passes in rounds) == 45


def test_an_error_ends_every_rollout_and_leaves_the_engine_usable(tiny_model):
    engine, ended = make_engine(tiny_model(), "reply"), []

    async def long(ctx):
        try:
            await ctx.generate(user("What?"), "actor", SamplingParams(500))
        finally:
            ended.append(True)

    async def failing(ctx):
        await asyncio.gather(long(ctx), ctx.call(lambda: 1 / 0))

    engine.chat.stop_ids = ()
    with pytest.raises(ZeroDivisionError):
        run(engine, failing)
    assert (ended, engine.sampler.busy, engine.cache.room) == ([True], False, engine.cache.capacity)


def test_it_runs_inside_a_notebooks_loop_and_a_rollout_may_sleep(tiny_model):
    async def sleepy(ctx):
        await asyncio.sleep(0.01)
        return await ctx.generate(user("What?"), "actor", SamplingParams(3))

    async def notebook():
        return run(make_engine(tiny_model(), "reply"), sleepy), await asyncio.sleep(0, "alive")

    (reply,), state = asyncio.run(notebook())
    assert (len(reply.ids), state) == (3, "alive")


def test_a_steps_draws_do_not_depend_on_how_much_a_rank_has_sampled(tiny_model):
    engine = make_engine(tiny_model(), "reply")

    def draws(requests):
        async def updates(ctx):
            async def own(_):
                return ctx.rng().random()

            await asyncio.gather(*(ctx.generate(user("Why?"), "actor", SamplingParams(1)) for _ in range(requests)))
            return [ctx.rng().random(), *await ctx.spread(own, "ab"), *await ctx.spread(own, "a"), ctx.rng().random()]

        return run(engine, updates)

    assert draws(0) == draws(3) and len(set(draws(0))) == 5


def test_only_a_built_in_methods_rollouts_may_leave_the_callers_thread():
    class Own(Binac):
        pass

    def built_in(kind):
        staged = stage(Binac, Policy())
        staged.method, staged.stream = kind(staged.config, None, len), Stream(staged.engine)
        with closing(staged.stream):
            return Rollouts(staged, [], "train", 1).lane.built_in

    assert (built_in(Binac), built_in(Own)) == (True, False)
