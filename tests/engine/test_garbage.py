"""A finished run's engine lies in a reference cycle, so its memory and its graphs stay until Python collects them."""

import gc

import pytest
import torch

from binac_fast.engine.budgets import free_memory
from binac_fast.engine.decode import DecodeBatch
from binac_fast.engine.graphs import captured
from tests.tiny import make_engine, sample, user

pytestmark = pytest.mark.gpu


def drop_in_a_cycle(held):
    held.append(held)


def test_what_only_garbage_holds_counts_as_free():
    device, size = torch.device("cuda", torch.cuda.current_device()), 1 << 28
    gc.collect()
    before = free_memory(device)
    drop_in_a_cycle([torch.empty(size, dtype=torch.uint8, device=device)])
    assert free_memory(device) > before - size // 2


def test_no_old_graph_is_collected_during_a_capture(tiny_model, monkeypatch):
    engine, step = make_engine(tiny_model(), "reply", device="cuda"), DecodeBatch.step
    old = [captured(lambda: torch.ones(2, device="cuda"))]

    def littering(batch):
        if torch.cuda.is_current_stream_capturing():
            drop_in_a_cycle([old.pop()])
            if gc.isenabled():  # as Python may at any allocation
                gc.collect()
        step(batch)

    monkeypatch.setattr(DecodeBatch, "step", littering)
    (reply,) = sample(engine, [user("7")], "actor", 1, 1.0)
    assert len(reply.ids) == 1 and not old
    assert gc.isenabled()
