"""Drafts change how many passes a reply takes, and nothing else."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binac_fast.engine.request import Request
from binac_fast.types import SamplingParams
from tests.tiny import CONVERSATIONS, make_engine


def decode(engine, params, related=(), rows=3):
    """Each row's ids and log-probs, and the number of passes."""
    contexts, actor = map(engine.chat.encode, CONVERSATIONS[1 : 1 + rows]), engine.adapters["actor"]
    requests = [Request(context, actor, params, [n], related=related) for n, context in enumerate(contexts)]
    for request in requests:
        engine.sampler.submit(request)
    passes = 0
    while engine.sampler.busy:
        passes += engine.sampler.advance().passes
    return [(request.ids, request.logp, request.stopped) for request in requests], passes


@pytest.fixture(scope="module", params=["reply", "all"])
def engine(request, tiny_model):
    engine = make_engine(tiny_model("gemma2"), request.param)
    engine.chat.stop_ids = tuple(range(0, 320, 40))
    return engine


@settings(max_examples=20)
@given(
    drafts=st.integers(1, 9),
    params=st.builds(SamplingParams, st.integers(1, 70), st.sampled_from([0.0, 0.2, 1.0]), st.sampled_from([0, 3])),
    flaw_every=st.integers(2, 30),
)
def test_replies_keep_their_bits_whatever_is_drafted(engine, drafts, params, flaw_every):
    engine.sampler.batches.draft_tokens = 0
    expected, passes = decode(engine, params)
    flawed = [[token if n % flaw_every else 9 for n, token in enumerate(ids)] for ids, _, _ in expected]
    engine.sampler.batches.draft_tokens = drafts
    replies, fewer = decode(engine, params, flawed)
    assert replies == expected
    assert fewer <= passes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_reply_that_repeats_a_related_text_takes_few_passes(tiny_model, device):
    engine, params = make_engine(tiny_model(), "reply", device=device, drafts=3), SamplingParams(24)
    engine.chat.stop_ids = ()
    ((ids, _, _),), _ = decode(engine, params, rows=1)
    ((again, _, _),), passes = decode(engine, params, [ids], rows=1)
    assert again == ids
    assert passes <= (11 if device == "cpu" else 16)  # a GPU's round is queued whole


def test_drafting_rests_where_it_gains_nothing(tiny_model, monkeypatch):
    engine, spans = make_engine(tiny_model(), "reply", drafts=7), []
    engine.chat.stop_ids, note = (), engine.sampler.batches.note
    monkeypatch.setattr(engine.sampler.batches, "note", lambda span, gain: (spans.append(span), note(span, gain)))
    decode(engine, SamplingParams(16 * 30, 3.0), rows=1)
    assert [n for n, span in enumerate(spans) if span > 1] == [0, 2, 6, 14]
