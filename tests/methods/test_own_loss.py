"""A method's own loss function: what it is given, the gradient that it yields, and its author's mistakes."""

import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch

from binac_fast import Example, Objective, Term, Update, UserError
from binac_fast.engine.sums import Sums
from binac_fast.methods.binac.imitation import imitation_loss
from binac_fast.methods.grpo.loss import grpo_loss
from binac_fast.methods.sdpo.loss import sdpo_loss
from tests.methods.staging import assert_same_update
from tests.tiny import CONVERSATIONS, make_engine, peft_twin, relative_error, sample, score, twin_logp, user


@pytest.fixture
def engine(tiny_model):
    return make_engine(tiny_model(), "reply", micro_batch_tokens=24, dtype="float32")


@pytest.fixture
def replies(engine):
    return sample(engine, CONVERSATIONS[:4], "actor", 5, 0.8)


def squares(logp, examples):
    return sum((row.sum() - example.reward) ** 2 for row, example in zip(logp, examples, strict=True))


@pytest.mark.parametrize("room", [None, 1], ids=["enough memory", "out of memory"])
def test_the_function_gets_every_example_and_its_gradient_is_pefts(tiny_model, engine, replies, room):
    examples, seen = [Example(reply, 0.0, weight=0.0) for reply in replies[:2]] + [Example(replies[2], -3.0)], []
    engine.learner.micro_batch.tokens = 64

    def loss(logp, batch):
        if room and len(batch) > room:
            raise torch.OutOfMemoryError
        seen.extend(batch)
        return squares(logp, batch), {"logp": torch.cat(logp)}

    twin = peft_twin(tiny_model(), engine)
    theirs = [twin_logp(twin, example.completion) for example in examples]
    sums = assert_same_update(engine, Update("actor", examples, 7, loss=loss), twin, squares(theirs, examples) / 7)
    assert set(seen) == set(examples) and (sums.examples, sums.dropped, sums.advantaged) == (3, 0, 3)
    assert sums.metrics()["logp"] == pytest.approx(torch.cat(theirs).mean().item(), rel=1e-4)
    assert (engine.learner.micro_batch.tokens < 64) == bool(room)


def test_the_optional_parameters_hold_the_samplers_the_references_and_the_teachers_log_probs(engine, replies):
    elsewhere, given = engine.chat.encode(user("Again?")), {}
    teachers = [replace(replies[0], context=elsewhere, adapter="critic"), replace(replies[1], adapter=None), None]
    replies = [replace(replies[0], logp=[-1.0] * len(replies[0].ids)), replies[1], replace(replies[2], logp=None)]
    examples = [Example(reply, 1.0, teacher=teacher) for reply, teacher in zip(replies, teachers, strict=True)]

    def loss(logp, batch, teacher_logp, ref_logp, old_logp):
        given.update(zip(batch, zip(old_logp, ref_logp, teacher_logp, strict=True), strict=True))
        return torch.cat(logp).sum()

    engine.backward(Update("actor", examples, 1, loss=loss))
    old, ref, taught = zip(*(given[example] for example in examples), strict=True)
    assert not any(row.requires_grad for row in (*old, *ref, *taught[:2])) and taught[2] is None
    expected = [replies[0].logp, replies[1].logp, *score(engine, replies[2:], "actor"), *score(engine, replies, None)]
    expected += [*score(engine, teachers[:1], "critic"), *score(engine, teachers[1:2], None)]
    for ours, theirs in zip((*old, *ref, *taught[:2]), expected, strict=True):
        assert ours.tolist() == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("reports_kl", [True, False])
def test_the_fused_loss_written_as_a_function_logs_the_same_metrics(engine, replies, reports_kl):
    replies[0] = replace(replies[0], logp=[logp - 1 for logp in replies[0].logp])
    examples = [Example(reply, a, weight=0.5) for reply, a in zip(replies, [1, -1, 0, 2], strict=True)]
    fused = Update("actor", examples, 3, Objective(beta=0.1))

    def loss(logp, batch, old_logp, ref_logp):
        options = {"objective": fused.objective, "sequence_ratio": False, "weighted_kl": False}
        value, metrics = grpo_loss(logp, batch, old_logp, ref_logp, **options)
        return value, {name: values for name, values in metrics.items() if reports_kl or name != "kl"}

    expected, gradient = engine.backward(fused).metrics(), engine.adapters["actor"].grad.clone()
    assert engine.backward(replace(fused, loss=loss)).metrics() == pytest.approx(expected, rel=1e-4)
    assert relative_error(engine.adapters["actor"].grad, gradient) < 1e-5
    assert all(expected[name] for name in ("kl", "clip_ratio/region_mean", "sampling/sampling_logp_difference/mean"))


def test_a_term_joins_the_gradient_and_keeps_its_metrics_apart(engine, replies):
    own, more = [Example(replies[0], 1.0)], [Example(reply, -2.0) for reply in replies[1:]]
    grad, terms = engine.adapters["actor"].grad, [Term("more", more, squares)]
    first, expected = engine.backward(Update("actor", own, 2)).metrics(), grad.clone()
    second = engine.backward(Update("actor", more, 2, loss=squares)).metrics()
    expected += grad
    both = engine.backward(Update("actor", own, 2, terms=terms)).metrics()
    assert relative_error(grad, expected) < 1e-5
    added = {"loss": first["loss"] + second["loss"], "more/loss": second["loss"], "more/nll": second["nll"]}
    assert both == pytest.approx(first | added)
    assert engine.backward(Update("actor", [], 2, terms=terms)).has_gradient
    assert not engine.backward(Update("actor", [], 2, loss=squares, terms=[Term("more", [], squares)])).has_gradient


def test_a_micro_batch_may_add_nothing(engine, replies):
    def of_the_first(logp, examples):
        return sum(row.sum() for row, example in zip(logp, examples, strict=True) if example.completion is replies[0])

    engine.learner.micro_batch.tokens = 1
    sums = engine.backward(Update("actor", [Example(reply, 1.0) for reply in replies], 1, loss=of_the_first))
    assert sums.loss == pytest.approx(sum(replies[0].logp), rel=1e-4)


def test_a_loss_without_a_gradient_keeps_no_activations_into_the_next_micro_batch(engine, replies, monkeypatch):
    earlier, hidden = [], engine.learner._hidden

    def watched(*arguments, **options):
        assert all(tensor() is None for tensor in earlier)
        earlier.append(weakref.ref(result := hidden(*arguments, **options)))
        return result

    monkeypatch.setattr(engine.learner, "_hidden", watched)
    engine.learner.micro_batch.tokens = 1
    engine.backward(Update("actor", [Example(reply, 1.0) for reply in replies], 1, loss=lambda logp, examples: 0))
    assert len(earlier) == len(replies)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_reward_beyond_fp32_gives_an_infinite_loss_and_no_warning(engine, replies):
    assert engine.backward(Update("actor", [Example(replies[0], 1e300)], 1)).loss == -float("inf")


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda logp, examples: None, "must return a tensor of one number, not a NoneType"),
        (lambda logp, examples: [row.sum() for row in logp], "not a list"),
        (lambda logp, examples: logp[0][:1], r"the sum over the examples, not the shape \[1\]"),
        (lambda logp, examples: logp[0].sum().item(), "has no gradient"),
        (lambda logp, examples: logp[0].sum().detach(), "has no gradient"),
        (lambda logp, examples: (logp[0].sum(), {"mine": 1.0}), "the metric 'mine' as a tensor"),
        (lambda logp, examples: (logp[0].sum(), {"loss": logp[0]}), "a metric named 'loss'"),
        (lambda logp, examples: (logp[0].sum(), {"reward": logp[0]}), "a metric named 'reward'"),
        (lambda logp: 0, r"must take \(logp, examples\)"),
        (lambda logp, examples, ref_logps: 0, "may also take old_logp, ref_logp, teacher_logp: .*'ref_logps'"),
    ],
)
def test_a_mistake_in_the_function_is_named(engine, replies, loss, message):
    with pytest.raises(UserError, match=message):
        engine.backward(Update("actor", [Example(replies[0], 1.0)], 1, loss=loss))


def test_the_built_in_losses_never_read_a_value_on_the_host(replies):
    """A tensor on the meta device has no values, so reading one raises."""
    logp = [torch.empty(len(reply.ids), device="meta", requires_grad=True) for reply in replies]
    examples, fixed = [Example(reply, 1.0) for reply in replies], [row.detach() for row in logp]
    options = {"objective": Objective(beta=0.1), "sequence_ratio": True, "weighted_kl": True}
    sdpo = partial(sdpo_loss, old_logp=fixed, ref_logp=fixed, teacher_logp=fixed, weight=1, ratio_cap=2, **options)
    for loss in (sdpo(logp, examples)[0], imitation_loss(logp, examples)):
        assert all(grad.is_meta for grad in torch.autograd.grad(loss, logp))


def test_the_sums_of_ranks_add_by_name_and_a_misspelt_name_is_an_error():
    first = Sums(loss=-3.0, normaliser=1, totals={"kl": 1.0}, counts={"kl": 2})
    second = Sums(loss=1.0, normaliser=3, totals={"kl": 2.0, "a/nll": 5.0}, counts={"kl": 4, "a/nll": 1})
    assert (first + Sums() + second).metrics() == {"loss": -0.5, "kl": 0.5, "a/nll": 5.0}
    with pytest.raises(TypeError):
        Sums(los=1.0)
