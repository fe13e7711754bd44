"""The packed decoder, the sampler and the learner, against transformers + PEFT on unpacked sequences."""

from dataclasses import replace

import pytest
import torch

from binac_fast.types import Example, Update
from binac_kernels.head import Objective
from tests.tiny import (
    CONVERSATIONS,
    FAMILIES,
    VARIANTS,
    make_engine,
    peft_twin,
    relative_error,
    sample,
    score,
    twin_grads,
    twin_logp,
)

SCOPES = ["reply", "all"]
ADVANTAGES = [1.0, -0.5, 0.3, 2.0, -1.0, 0.7, -0.2]


def gradient_errors(folder, engine, tolerance):
    """Check the log-probs, and return the replies, the exact gradients and the error of each of ours."""
    replies = sample(engine, CONVERSATIONS, "actor", 9, 0.8)
    twin = peft_twin(folder, engine)
    expected = [twin_logp(twin, reply) for reply in replies]
    flat = torch.cat(expected)
    assert relative_error([x for reply in replies for x in reply.logp], flat) < tolerance
    assert relative_error([x for row in score(engine, replies, "actor") for x in row], flat) < tolerance

    examples = [Example(replace(reply, logp=None), a) for reply, a in zip(replies, ADVANTAGES, strict=True)]
    engine.backward(Update("actor", examples, 1.0))
    sum(-advantage * logp.sum() for advantage, logp in zip(ADVANTAGES, expected, strict=True)).backward()
    ours, theirs = engine.adapters["actor"].tensors(grad=True), twin_grads(twin)
    assert ours.keys() == theirs.keys()
    return replies, theirs, {name: relative_error(ours[name], theirs[name]) for name in ours}


def check_against_twin(folder, engine, tolerance):
    return max(gradient_errors(folder, engine, tolerance)[2].values())


def check_bf16(folder, engine):
    """In a recurrent model, rounding can move a gate's gradient by a quarter in transformers too.

    So there a gradient may exceed the limit, up to twice transformers' own error in that gradient.
    """
    replies, exact, errors = gradient_errors(folder, engine, 1e-2)
    limits = dict.fromkeys(errors, 0.1)
    if engine.decoder.recurrent:
        twin = peft_twin(folder, engine)
        for weight in twin.parameters():
            weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
        sum(-a * twin_logp(twin, reply).float().sum() for reply, a in zip(replies, ADVANTAGES, strict=True)).backward()
        limits = {name: max(0.1, 2 * relative_error(grad, exact[name])) for name, grad in twin_grads(twin).items()}
    assert not {name: error for name, error in errors.items() if not error < limits[name]}


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("family", FAMILIES | VARIANTS)
def test_log_probs_and_gradients(tiny_model, family, scope, backend):
    folder = tiny_model(family)
    assert check_against_twin(folder, make_engine(folder, scope, backend, dtype="float32"), 1e-4) < 1e-4


@pytest.mark.parametrize("scope", SCOPES)
def test_tight_budgets_evict_split_and_recompute(tiny_model, scope):
    folder = tiny_model("gemma2")
    engine = make_engine(folder, scope, cache_tokens=70, micro_batch_tokens=3, rows=3, dtype="float32")
    assert check_against_twin(folder, engine, 1e-4) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("family", FAMILIES | VARIANTS)
def test_bf16_on_a_gpu(tiny_model, family, scope):
    folder = tiny_model(family)
    check_bf16(folder, make_engine(folder, scope, device="cuda"))


@pytest.mark.parametrize("scope", SCOPES)
def test_off_policy_loss_with_clipping_and_kl(tiny_model, scope):
    folder, objective = tiny_model("qwen3"), Objective(utility_weight=0.5, epsilon=0.1, epsilon_high=0.3, beta=0.2)
    engine = make_engine(folder, scope, dtype="float32")
    replies = sample(engine, CONVERSATIONS, "critic", 6, 1.0)  # another adapter's, so the ratios are far from 1
    replies.append(replies[0])  # equal replies with opposite advantages merge as nodes, and are clipped apart
    rewards = [*ADVANTAGES, -1.0]
    examples = [Example(r, a, baseline=0.1, utility=0.2, weight=1.5) for r, a in zip(replies, rewards, strict=True)]
    sums = engine.backward(Update("actor", examples, 1.0, objective))

    twin, loss = peft_twin(folder, engine), 0
    for reply, advantage in zip(replies, rewards, strict=True):
        logp = twin_logp(twin, reply)
        with torch.no_grad(), twin.disable_adapter():
            base = twin_logp(twin, reply)
        ratio, kl = (logp - torch.tensor(reply.logp)).exp(), (base - logp).exp() - (base - logp) - 1
        loss += 1.5 * (0.2 * kl - torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.3) * advantage)).sum()
    loss.backward()
    assert 0 < sums.metrics()["clip_ratio/region_mean"] < 1
    assert sums.loss == pytest.approx(loss.item(), rel=1e-4)
    ours = engine.adapters["actor"].tensors(grad=True)
    assert max(relative_error(ours[name], grad) for name, grad in twin_grads(twin).items()) < 1e-4
