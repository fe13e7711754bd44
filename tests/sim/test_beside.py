"""What runs beside the rollouts on a GPU: users' code, the next round, and the copy of the last step."""

import asyncio
import threading

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from binac_fast.engine.batches import Batches
from binac_fast.engine.decode import DecodeBatch
from binac_fast.engine.ranks import join_world
from binac_fast.engine.request import Request, run_all
from binac_fast.errors import UserError
from binac_fast.runs.checkpoint import State
from binac_fast.runs.folder import RunFolder
from binac_fast.runs.saver import Saver
from binac_fast.runs.state import Progress, checkpoints
from binac_fast.types import SamplingParams
from sim import device, transfers
from tests.tiny import make_engine, run, user

pytestmark = pytest.mark.sim


@pytest.fixture
def engine(tiny_model):
    """On torch's ops, which the simulator runs quickly."""
    engine = make_engine(tiny_model(), "reply", "torch", device="cuda", dtype="float32", cache_tokens=512)
    engine.chat.stop_ids = ()
    return engine


def test_no_graph_is_captured_while_a_call_runs(engine, monkeypatch):
    wanted, captured, calling, get, capture = threading.Event(), threading.Event(), [], Batches.get, DecodeBatch.capture
    beside_a_call = []

    def noting_get(*arguments):
        wanted.set()
        return get(*arguments)

    def noting_capture(*arguments):
        beside_a_call.append(bool(calling))
        captured.set()
        capture(*arguments)

    def reward():
        calling.append(True)
        was_wanted = wanted.wait(60)
        captured.wait(0.7)  # time enough for the second thread to begin a capture, if it were to
        calling.clear()
        return was_wanted

    async def both(ctx):
        return await asyncio.gather(ctx.call(reward), ctx.generate(user("What?"), "actor", SamplingParams(2)))

    monkeypatch.setattr(Batches, "get", noting_get)
    monkeypatch.setattr(DecodeBatch, "capture", noting_capture)
    was_wanted, (reply,) = run(engine, both)
    assert (was_wanted, beside_a_call, len(reply.ids)) == (True, [False], 2)


def test_a_queued_round_is_dropped_when_the_learner_needs_its_slots(engine):
    def requests():
        context = engine.chat.encode(user("What?"))
        return [Request(context, engine.adapters["actor"], SamplingParams(18), [seed]) for seed in range(2)]

    expected, disturbed = run_all(engine.sampler, requests()), requests()
    for request in disturbed:
        engine.sampler.submit(request)
    replays = device.counts["replays"]
    assert engine.sampler.advance().passes == 16 and device.counts["replays"] == replays + 18
    engine.sampler.make_room(engine.cache.room + 1)
    run_all(engine.sampler, [])
    assert [request.ids for request in disturbed] == [request.ids for request in expected]


def test_the_ranks_reduce_on_the_gpu_as_they_join(monkeypatch):
    reduced = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    stubs = {"is_initialized": lambda: True, "get_rank": lambda: 0, "new_group": lambda **_: None}
    for name, stub in (stubs | {"all_reduce": reduced.append}).items():
        monkeypatch.setattr(dist, name, stub)
    join_world(None)
    assert [tensor.is_cuda for tensor in reduced] == [True]


@pytest.fixture
def saving(engine, tmp_path):
    """A saver that has begun to copy step 1, with a moment of all ones, after saving step 0."""
    moment = torch.zeros(4, device="cuda")
    state = State({"keep_checkpoints": 2}, "", Progress(), {}, None)
    saver = Saver(RunFolder(tmp_path), state, engine, {"moment": moment}, "base")
    saver.keep(Progress(step=0), None)
    saver.save()
    moment += 1
    blocking = device.counts["blocking copies"]
    saver.keep(Progress(step=1), None)
    assert device.counts["blocking copies"] == blocking and transfers.in_flight
    return saver


def fail_the_gpu(monkeypatch):
    def synchronize(_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    transfers.in_flight.clear()
    monkeypatch.setattr(torch.cuda.Event, "synchronize", synchronize)


@pytest.mark.parametrize("fails_later", [False, True])
def test_the_last_step_is_saved_once_its_copy_has_arrived(saving, tmp_path, monkeypatch, fails_later):
    if fails_later:
        transfers.finish()
        fail_the_gpu(monkeypatch)
    saving.save()
    assert load_file(checkpoints(tmp_path)[1] / "optimizer.safetensors")["moment"].tolist() == [1] * 4


def test_a_copy_that_the_gpu_did_not_finish_is_never_saved(saving, tmp_path, monkeypatch):
    transfers.in_flight.popleft().finish()
    fail_the_gpu(monkeypatch)
    with pytest.raises(UserError, match="step 1 is not saved"):
        saving.save()
    assert list(checkpoints(tmp_path)) == [0]
