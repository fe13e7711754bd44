import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from binac_fast.engine.decode import DecodeBatch
from binac_fast.engine.kv_cache import SCRATCH, PrefixCache
from binac_fast.engine.path import Path
from binac_fast.model.backends import choose_backend
from binac_fast.model.decoder import Decoder
from binac_fast.model.loading import Pretrained
from binac_fast.model.lora import Adapter
from binac_fast.model.runtime import Runtime
from tests.tiny import CONVERSATIONS, FAMILIES, make_engine, peft_twin, perturb, user


@pytest.mark.parametrize("scope", ["reply", "all"])
def test_replies_do_not_depend_on_batching_or_eviction(tiny_model, scope):
    engines = make_engine(tiny_model(), scope), make_engine(tiny_model(), scope, cache_tokens=120, rows=4)
    for engine in engines:
        engine.chat.stop_ids = tuple(range(0, 320, 12))  # so that rows finish at different times
    roomy, tight = (engine.sample(CONVERSATIONS * 3, "actor", 40, 1.0) for engine in engines)
    assert [reply.ids for reply in roomy] == [reply.ids for reply in tight]
    assert len({len(reply.ids) for reply in roomy}) > 5
    for reply in roomy:
        stops = [token in engines[0].chat.stop_ids for token in reply.ids]
        assert not any(stops[:-1])
        assert stops[-1] != reply.cut_off
        assert len(reply.logp) == len(reply.ids) == (40 if reply.cut_off else len(reply.ids))


def test_first_tokens_follow_the_models_distribution(tiny_model):
    engine = make_engine(tiny_model(), "reply", rows=512)
    replies = engine.sample([user("What?")] * 4000, "actor", 1, 0.4)
    with torch.no_grad():
        logits = peft_twin(tiny_model(), engine)(input_ids=torch.tensor([replies[0].context.ids])).logits[0, -1]
    expected = (logits / 0.4).softmax(-1).numpy()
    seen = np.bincount([reply.ids[0] for reply in replies], minlength=len(expected)) / len(replies)
    assert (np.abs(seen - expected) < 5 * np.sqrt(expected * (1 - expected) / len(replies)) + 1e-3).all()


def test_a_stop_string_ends_a_reply_in_the_plain_format(tiny_model):
    engine = make_engine(tiny_model("gemma"), "reply")
    whole = engine.sample([user("What?")] * 8, "actor", 40, 1.0)
    engine.chat.stop_strings = ("e", "Z")
    engine.begin(0)
    stopped = engine.sample([user("What?")] * 8, "actor", 40, 1.0)
    assert sum(len(reply.ids) < 40 for reply in stopped) > 4
    for before, after in zip(whole, stopped, strict=True):
        texts = [engine.chat.tokenizer.decode(before.ids[: n + 1], skip_special_tokens=True) for n in range(40)]
        end = next((n + 1 for n, text in enumerate(texts) if "e" in text or "Z" in text), 40)
        assert after.ids == before.ids[:end]
        assert not set(after.text) & {"e", "Z"}


@pytest.mark.parametrize("scope", ["reply", "all"])
def test_kv_computed_under_an_adapter_dies_with_its_update(tiny_model, scope):
    used, fresh = make_engine(tiny_model(), scope), make_engine(tiny_model(), scope)
    before = used.sample(CONVERSATIONS, "actor", 6, 0.0)
    for engine in (used, fresh):
        perturb(engine.adapters["actor"], seed=9)
    after, expected = (engine.sample(CONVERSATIONS, "actor", 6, 0.0) for engine in (used, fresh))
    assert [reply.ids for reply in after] == [reply.ids for reply in expected] != [reply.ids for reply in before]
    np.testing.assert_allclose(after[0].logp, expected[0].logp, atol=1e-5)


PATHS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=3)


@settings(max_examples=60)
@given(rounds=st.lists(st.tuples(PATHS, st.integers(0, 1)), max_size=12))
def test_a_hit_is_a_slot_that_still_holds_its_prefix(tiny_model, rounds):
    cache = PrefixCache(choose_backend(Pretrained(str(tiny_model())).spec, Runtime.on("cpu")), capacity=28)
    contents, in_use = {}, []
    for sequences, label in rounds:
        paths = [Path.of(tokens, 2, label) for tokens in sequences]
        claim = cache.claim(paths, 1, in_use)
        written = [*claim.slots[claim.missing], *claim.spare.flat]
        assert len(set(written)) == len(written)
        assert not set(written) & {SCRATCH, *(slot for slots in in_use for slot in slots)}
        contents |= dict.fromkeys(claim.spare.flat)
        for index, path in enumerate(paths):
            nodes = claim.forest.path(index).numpy()
            for depth, node in enumerate(nodes):
                if claim.missing[node]:
                    contents[claim.slots[node]] = path.head(depth + 1).key
                assert contents[claim.slots[node]] == path.head(depth + 1).key
            cache.remember(path, claim.slots[nodes])
        in_use = [claim.slots[claim.forest.path(0).numpy()]]


class MetaWeights:
    def __contains__(self, name):
        return name.endswith(".weight")

    def read(self, name, *shape):
        return torch.empty(shape, device="meta")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_captured_step_needs_no_values(tiny_model, family):
    """On the meta device a host sync or a data-dependent shape raises, as it would break a CUDA graph."""
    spec, runtime = Pretrained(str(tiny_model(family))).spec, Runtime(torch.device("meta"), torch.bfloat16)
    decoder = Decoder(spec, MetaWeights(), runtime)
    decoder.slots.hold([Adapter(spec, runtime, 4, 8)])
    batch = DecodeBatch(decoder, PrefixCache(decoder.backend, 100), rows=8, width=32)
    buffers = {name: value for name, value in vars(batch).items() if isinstance(value, torch.Tensor)}
    batch.step()
    assert all(getattr(batch, name) is buffer for name, buffer in buffers.items())  # a graph holds their addresses


def test_padded_batches_that_are_reused_give_the_same_replies(tiny_model, monkeypatch):
    """The path that CUDA graphs take, with a direct call in place of each replay."""
    monkeypatch.setattr(DecodeBatch, "capture", lambda batch: None)
    plain, padded = (make_engine(tiny_model("gemma2"), "reply", "torch", rows=12) for _ in range(2))
    padded.sampler.use_graphs = True
    for seed in (1, 2):
        for engine in (plain, padded):
            engine.chat.stop_ids = tuple(range(0, 320, 20))
            perturb(engine.adapters["actor"], seed)
        expected, replies = (engine.sample(CONVERSATIONS * 3, "actor", 35, 1.0) for engine in (plain, padded))
        assert [reply.ids for reply in replies] == [reply.ids for reply in expected]


@pytest.mark.gpu
def test_two_replays_draw_different_samples(tiny_model):
    engine = make_engine(tiny_model(), "reply", device="cuda")
    first, second = (engine.sample(CONVERSATIONS, "actor", 20, 1.0) for _ in range(2))
    assert engine.sampler.use_graphs
    assert all(a.ids != b.ids for a, b in zip(first, second, strict=True))
