"""A run uses only the names that `Engine` and `Decoder` declare, so either can get a second implementation."""

import pytest
import torch

import binac_fast
from binac_fast.engine.engine import ModelEngine
from binac_fast.engine.interface import Engine
from binac_fast.model.decoder import Decoder
from binac_fast.model.loading import Pretrained
from binac_fast.model.packed import PackedDecoder
from binac_fast.runs.saver import Saver
from binac_fast.trainer import assembly
from binac_fast.trainer.optimizer import Optimizer
from tests.commands import small
from tests.tiny import CONVERSATIONS, make_engine, sample, score


def declared(interface):
    return {name for name in (*interface.__annotations__, *vars(interface)) if not name.startswith("_")}


def narrowed(interface, implementation, used):
    """An object that has the interface's names and no others. It adds those that are read to `used`."""

    class Narrowed:
        __slots__ = ()

        def __getattr__(self, name):
            assert name in declared(interface), f"{interface.__name__} does not declare {name}"
            used.add(name)
            return getattr(implementation, name)

    return Narrowed()


@pytest.mark.parametrize("changes", [{"max_staleness": 1}, {"method": "grpo", "adapter_scope": "all", "beta": 0.1}])
def test_a_run_on_the_interfaces_alone_trains_the_same_adapter(tiny_model, tmp_path, monkeypatch, changes):
    def train(name):
        run = binac_fast.train(**small(tiny_model(), tmp_path / name, steps=2, quiet=True, **changes))
        assert all(line["grad_norm"] > 0 for line in run.metrics)
        return (run.path / "adapters/actor/adapter_model.safetensors").read_bytes()

    expected, load, of_decoder, of_engine = train("plain"), Pretrained.decoder, set(), set()
    monkeypatch.setattr(Pretrained, "decoder", lambda *given: narrowed(Decoder, load(*given), of_decoder))
    monkeypatch.setattr(assembly, "ModelEngine", lambda *a, **k: narrowed(Engine, ModelEngine(*a, **k), of_engine))
    assert train("narrowed") == expected
    # The start-up check on a GPU uses the first three, and a model with recurrent layers the last.
    assert of_decoder | {"spec", "plain", "on", "state_pools"} == declared(Decoder)
    assert {"sampler", "backward", "prefilled"} <= of_engine


def test_the_weights_change_only_after_the_saver_has_copied_them(tiny_model, tmp_path, monkeypatch):
    events, keep, apply = [], Saver.keep, Optimizer.apply
    monkeypatch.setattr(Saver, "keep", lambda *given: (keep(*given), events.append("copy")))
    monkeypatch.setattr(Saver, "wait_for_copy", lambda _: events.append("wait"))
    monkeypatch.setattr(Optimizer, "apply", lambda *given: (events.append("update"), apply(*given))[1])
    binac_fast.train(**small(tiny_model(), tmp_path, method="grpo", steps=2, eval_size=0, save_every=9, quiet=True))
    assert [events[index - 1] for index, event in enumerate(events) if event == "update"] == ["wait", "wait"]


def test_the_learner_running_out_of_memory_leaves_the_samplers_prefill_alone(tiny_model, monkeypatch):
    engine, prefill = make_engine(tiny_model(), "reply"), PackedDecoder.prefill
    replies, chunk = sample(engine, CONVERSATIONS, "actor", 2, 1.0), engine.sampler.prefill.chunk.tokens

    def cramped(decoder, forest, live, *rest):
        if live.sum() > 20:
            raise torch.OutOfMemoryError
        prefill(decoder, forest, live, *rest)

    engine.clear_cache()
    monkeypatch.setattr(PackedDecoder, "prefill", cramped)
    score(engine, replies, "actor")
    assert engine.learner.prefill.chunk.tokens <= 20 < chunk == engine.sampler.prefill.chunk.tokens
