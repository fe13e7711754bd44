from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

from binac_fast.engine.batches import Batches
from binac_fast.engine.decode import DecodeBatch
from binac_fast.engine.kv_cache import PrefixCache
from binac_fast.engine.path import TokenPath
from binac_fast.engine.request import Request, run_all
from binac_fast.model.loading import Pretrained
from binac_fast.model.lora import Adapter
from binac_fast.model.packed import PackedDecoder
from binac_fast.model.runtime import Runtime
from binac_fast.types import Completion, SamplingParams
from tests.tiny import (
    CONVERSATIONS,
    FAMILIES,
    make_engine,
    peft_twin,
    perturb,
    relative_error,
    sample,
    score,
    twin_logp,
    user,
)


@pytest.mark.parametrize("scope", ["reply", "all"])
def test_replies_do_not_depend_on_batching_or_eviction(tiny_model, scope):
    engines = make_engine(tiny_model(), scope), make_engine(tiny_model(), scope, cache_tokens=120, rows=4)
    for engine in engines:
        engine.chat.stop_ids = tuple(range(0, 320, 12))  # so that rows finish at different times
    roomy, tight = (sample(engine, CONVERSATIONS * 3, "actor", 40, 1.0) for engine in engines)
    assert [reply.ids for reply in roomy] == [reply.ids for reply in tight]
    assert len({len(reply.ids) for reply in roomy}) > 5
    for reply in roomy:
        stops = [token in engines[0].chat.stop_ids for token in reply.ids]
        assert not any(stops[:-1])
        assert stops[-1] != reply.cut_off
        assert len(reply.logp) == len(reply.ids) == (40 if reply.cut_off else len(reply.ids))


def test_first_tokens_follow_the_models_distribution(tiny_model):
    engine = make_engine(tiny_model(), "reply", rows=512, dtype="float32")
    replies = sample(engine, [user("What?")] * 4000, "actor", 1, 0.4)
    with torch.no_grad():
        logits = peft_twin(tiny_model(), engine)(input_ids=torch.tensor([replies[0].context.ids])).logits[0, -1]
    expected = (logits / 0.4).softmax(-1).numpy()
    seen = np.bincount([reply.ids[0] for reply in replies], minlength=len(expected)) / len(replies)
    assert (np.abs(seen - expected) < 5 * np.sqrt(expected * (1 - expected) / len(replies)) + 1e-3).all()


def test_a_stop_string_ends_a_reply_in_the_plain_format(tiny_model):
    engine = make_engine(tiny_model("gemma"), "reply")
    whole = sample(engine, [user("What?")] * 8, "actor", 40, 1.0)
    engine.chat.stop_strings = ("e", "Z")
    engine.cache.clear()
    stopped = sample(engine, [user("What?")] * 8, "actor", 40, 1.0)
    assert sum(len(reply.ids) < 40 for reply in stopped) > 4
    for before, after in zip(whole, stopped, strict=True):
        texts = [engine.chat.tokenizer.decode(before.ids[: n + 1], skip_special_tokens=True) for n in range(40)]
        end = next((n + 1 for n, text in enumerate(texts) if "e" in text or "Z" in text), 40)
        assert after.ids == before.ids[:end]
        assert not set(after.text) & {"e", "Z"}


@pytest.mark.parametrize("scope", ["reply", "all"])
def test_kv_computed_under_an_adapter_dies_with_its_update(tiny_model, scope):
    used, fresh = make_engine(tiny_model(), scope), make_engine(tiny_model(), scope)
    before = sample(used, CONVERSATIONS, "actor", 6, 0.0)
    for engine in (used, fresh):
        perturb(engine.adapters["actor"], seed=9)
    after, expected = (sample(engine, CONVERSATIONS, "actor", 6, 0.0) for engine in (used, fresh))
    assert [reply.ids for reply in after] == [reply.ids for reply in expected] != [reply.ids for reply in before]
    np.testing.assert_allclose(after[0].logp, expected[0].logp, atol=1e-5)


class MetaWeights:
    def __contains__(self, name):
        return name.endswith(".weight")

    def read(self, name, *shape):
        return torch.empty(shape, device="meta")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("span", [1, 4])
def test_the_captured_step_needs_no_values(tiny_model, family, span):
    """On the meta device a host sync or a data-dependent shape raises, as it would break a CUDA graph."""
    spec, runtime = Pretrained(str(tiny_model(family))).spec, Runtime(torch.device("meta"), torch.bfloat16)
    decoder = PackedDecoder(spec, MetaWeights(), runtime)
    decoder.bank.hold([Adapter(spec, runtime, 4, 8)])
    batch = Batches(decoder, PrefixCache(decoder.kv_pools, 100), 3).get(8, 32, span, 64, truncates=span > 1)
    batch.load([])
    buffers = {name: value for name, value in vars(batch).items() if isinstance(value, torch.Tensor)}
    batch.step()
    assert all(getattr(batch, name) is buffer for name, buffer in buffers.items())  # a graph holds their addresses


def test_padded_batches_that_are_reused_give_the_same_replies(tiny_model, monkeypatch):
    """The path that CUDA graphs take, with a direct call in place of each replay."""
    monkeypatch.setattr(DecodeBatch, "capture", lambda batch: None)
    plain, padded = (make_engine(tiny_model("gemma2"), "reply", "torch", rows=12) for _ in range(2))
    padded.sampler.batches.use_graphs, padded.sampler.batches.draft_tokens = True, 2
    for seed in (1, 2):
        for engine in (plain, padded):
            engine.chat.stop_ids = tuple(range(0, 320, 20))
            perturb(engine.adapters["actor"], seed)
        expected, replies = (sample(engine, CONVERSATIONS * 3, "actor", 35, 1.0) for engine in (plain, padded))
        assert [reply.ids for reply in replies] == [reply.ids for reply in expected]


@pytest.mark.gpu
def test_two_replays_draw_different_samples(tiny_model):
    engine = make_engine(tiny_model(), "reply", device="cuda")
    first, second = (sample(engine, CONVERSATIONS, "actor", 20, 1.0, seed) for seed in range(2))
    assert engine.sampler.batches.use_graphs
    assert all(a.ids != b.ids for a, b in zip(first, second, strict=True))


def mixed_requests(engine):
    """Of two adapters, an older version of one, and the base model, each with its own sampling."""
    older = engine.adapters["actor"].snapshot()
    perturb(engine.adapters["actor"], seed=9)
    kinds = [
        (older, SamplingParams(9, 0.7)),
        (engine.adapters["actor"], SamplingParams(14, 1.0)),
        (engine.adapters["critic"], SamplingParams(5, 0.0)),
        (None, SamplingParams(11, 1.3, top_k=5)),
    ]
    contexts = map(engine.chat.encode, CONVERSATIONS[1:4])
    return [Request(context, *kind, [n]) for n, context in enumerate(contexts) for kind in kinds]


@pytest.mark.parametrize(
    ("backend", "device"), [("auto", "cpu"), ("torch", "cpu"), pytest.param("auto", "cuda", marks=pytest.mark.gpu)]
)
def test_one_batch_holds_rows_of_any_adapter_version_and_temperature(tiny_model, backend, device):
    engine = make_engine(tiny_model("gemma2"), "reply", backend, device, dtype="float32" if device == "cpu" else None)
    requests = mixed_requests(engine)
    for request in requests:
        engine.sampler.submit(request)
    passes = 0
    while engine.sampler.busy:
        passes += engine.sampler.advance().passes
    assert passes == 14
    for request in requests:
        engine.adapters["actor"] = request.adapter or engine.adapters["actor"]
        twin = peft_twin(tiny_model("gemma2"), engine)
        reply = Completion([], request.context, request.ids, "", None, request.params.temperature or 1.0)
        with torch.no_grad(), nullcontext() if request.adapter else twin.disable_adapter():
            assert relative_error(request.logp, twin_logp(twin, reply)) < (1e-5 if device == "cpu" else 1e-2)


@pytest.mark.parametrize("scope", ["reply", "all"])
def test_a_row_that_gives_way_to_the_learner_goes_on_with_the_same_bits(tiny_model, scope):
    engine = make_engine(tiny_model(), scope, cache_tokens=400)
    requests = [
        Request(engine.chat.encode(m), engine.adapters["actor"], SamplingParams(40), [n])
        for n, m in enumerate(CONVERSATIONS)
    ]
    expected = run_all(engine.sampler, [replace(request, ids=[], logp=[]) for request in requests])
    for request in requests:
        engine.sampler.submit(request)
    while engine.sampler.busy:
        engine.sampler.advance()
        engine.sampler.make_room(330)
        assert engine.cache.room >= 330
        engine.cache.release(
            engine.cache.acquire(TokenPath.of([], 0, 0), engine.cache.room)
        )  # evicts all that is not held
    assert [(r.ids, r.logp) for r in requests] == [(r.ids, r.logp) for r in expected]
    assert sum(r.computed for r in requests) > 2 * sum(r.computed for r in expected)


@pytest.mark.parametrize("limits", [{"top_k": 7}, {"top_p": 0.3}, {"top_p": 0.995}, {"top_k": 20, "top_p": 0.5}])
def test_top_k_and_top_p_keep_what_transformers_keeps_and_the_ratio_is_1(tiny_model, limits):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    engine = make_engine(tiny_model("gemma2"), "reply", rows=512, dtype="float32")
    replies = sample(engine, [user("What?")] * 1500, "actor", 1, 0.8, **limits)
    with torch.no_grad():
        logits = peft_twin(tiny_model("gemma2"), engine)(input_ids=torch.tensor([replies[0].context.ids])).logits[:, -1]
    kept = TopKLogitsWarper(limits.get("top_k", 999))(None, logits / 0.8)
    expected = TopPLogitsWarper(limits.get("top_p", 1.0))(None, kept)[0].softmax(-1).numpy()
    seen = np.bincount([reply.ids[0] for reply in replies], minlength=len(expected)) / len(replies)
    assert not seen[expected == 0].any()
    assert (np.abs(seen - expected) < 5 * np.sqrt(expected * (1 - expected) / len(replies)) + 1e-3).all()
    np.testing.assert_allclose([reply.logp for reply in replies[:50]], score(engine, replies[:50], "actor"), atol=1e-5)
