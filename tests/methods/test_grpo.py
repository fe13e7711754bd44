"""GRPO against TRL's own trainer: the same replies and rewards must give the same advantages, loss and gradient."""

import random
from dataclasses import replace
from functools import partial

import pytest
from transformers import AutoTokenizer

from binac_fast.methods.grpo.loss import grpo_loss
from binac_fast.methods.grpo.method import Grpo
from binac_fast.problem import Problem
from binac_fast.types import Example, Update
from binac_kernels.head import Objective
from tests.environments.scripted import Scripted
from tests.methods.staging import Staged, assert_same_update, descend, scripted, stage
from tests.tiny import make_engine, peft_twin, perturb, sample, score, user

PROBLEMS = [Problem(text) for text in ("What is the answer?", "What is the problem?", "7", "Again?")]
GROUP, LONGEST, TEMPERATURE = 3, 6, 0.8
REWARDS = [1.0, None, 0.0, 0.2, 0.2, 0.2, -1.0, 0.5, 2.0, None, 1.0, None]
LENGTHS = [2, 6, 6, 1, 3, 6, 6, 4, 5, 2, 3, 6]  # the longest are cut off
OPTIONS = [
    {},
    {"loss_type": "grpo", "mask_truncated_completions": True, "beta": 0.3},
    {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
    {"loss_type": "bnpo", "scale_rewards": "batch", "epsilon": 0.1},
    {"loss_type": "cispo"},
    {"loss_type": "cispo", "epsilon_high": 1.1, "beta": 0.3, "mask_truncated_completions": True},
    {"epsilon": 0.1, "epsilon_high": 0.3, "beta": 0.3, "mask_truncated_completions": True},
    {"beta": 0.3, "use_bias_correction_kl": False},
    {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.05, "epsilon_high": 3.0},
    {"importance_sampling_level": "sequence", "beta": 0.3, "epsilon": 0.9, "epsilon_high": 0.05},
    {"importance_sampling_level": "sequence", "loss_type": "cispo", "epsilon_high": 1.02},
]


def trl_trainer(folder, out, model, replies, options):
    """TRL grades, normalises and scores a batch that we sampled."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    config = trl.GRPOConfig(
        str(out),
        num_generations=GROUP,
        max_completion_length=LONGEST,
        temperature=TEMPERATURE,
        per_device_train_batch_size=len(replies),
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        report_to="none",
        **options,
    )
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    trainer = trl.GRPOTrainer(
        model,
        scripted(REWARDS),
        config,
        datasets.Dataset.from_dict({"prompt": [problem.messages for problem in PROBLEMS]}),
        processing_class=tokenizer,
    )
    trainer._generate_single_turn = lambda *_: ([list(reply.ids) for reply in replies], None, None)
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    return trainer


def copy_weights(adapter, model):
    weights = adapter.tensors()
    for name, parameter in model.named_parameters():
        if ".default" in name:
            parameter.data.copy_(weights[name.replace(".default", "")])


@pytest.mark.parametrize("iterations", [1, 2], ids=["on-policy", "off-policy"])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(map(str, options.values())) or "defaults")
def test_advantages_loss_and_gradient_are_trls(tiny_model, tmp_path, options, iterations):
    options = options | {"num_iterations": iterations}
    engine = make_engine(tiny_model(), "all", micro_batch_tokens=48, dtype="float32")
    sizes = {"group_size": GROUP, "max_new_tokens": LONGEST, "temperature": TEMPERATURE}
    rollout = stage(Grpo, Staged(engine, LENGTHS), scripted(REWARDS), **sizes, **options).collect(PROBLEMS, 1)
    replies, adapter = rollout.samples, engine.adapters["actor"]
    assert len(rollout.updates) == iterations

    model = peft_twin(tiny_model(), engine)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()  # TRL's reference is the model that it starts with, and ours the base model
    trainer = trl_trainer(tiny_model(), tmp_path, model, replies, options)
    copy_weights(adapter, model)
    batch = trainer._generate_and_score_completions([{"prompt": reply.messages} for reply in replies])
    trained = batch["completion_mask"].any(1)
    assert trained.all() != options.get("mask_truncated_completions", False)
    update = rollout.updates[-1]
    ours = [example.advantage(update.objective) for example in update.examples]
    assert ours == pytest.approx(batch["advantages"][trained].tolist(), abs=1e-6)

    if iterations > 1:
        descend(engine, rollout.updates[0], 0.001)
        copy_weights(adapter, model)
    sums = assert_same_update(engine, update, model, trainer._compute_loss(model, batch))
    assert (sums.totals["clip_ratio/region_mean"] > 0) == (
        iterations > 1 and options != {"loss_type": "cispo", "num_iterations": 2}
    )
    assert sums.totals["clip_ratio/region_mean"] < sum(
        len(example.completion.ids) for example in update.examples if example.reward
    )
    useful = sum(bool(advantage) for advantage in ours)
    assert (sums.advantaged, sums.dropped) == (useful, 0 if "beta" in options else len(ours) - useful)
    assert ("kl" in sums.metrics()) == ("beta" in options)
    if "beta" in options:
        assert [sums.metrics()["kl"]] == pytest.approx(trainer._metrics["train"]["kl"], rel=1e-3)


def advantages(scores, size, **settings):
    grpo = stage(Grpo, Scripted(lambda *_: "a"), scripted(scores), group_size=size, **settings)
    (update,) = grpo.collect(PROBLEMS[: len(scores) // size], 1).updates
    return [example.advantage(update.objective) for example in update.examples]


@pytest.mark.parametrize("scaling", ["group", "batch", "none"])
def test_equal_rewards_and_a_lone_reward_have_no_advantage_at_all(scaling):
    assert advantages([0.2] * 8, 8, scale_rewards=scaling) == [0.0] * 8
    assert advantages([None, 0.7, None, None], 2, scale_rewards=scaling) == [0.0] * 4
    rng = random.Random(0)
    for size in range(2, 40):
        assert advantages([rng.uniform(-9, 9)] * size, size, scale_rewards=scaling) == [0.0] * size


def test_a_missing_reward_is_not_a_zero():
    assert advantages([1.0, None, 0.0], 3, scale_rewards="none") == [0.5, 0.0, -0.5]


def test_a_rank_without_problems_returns_the_same_updates(tiny_model):
    grpo = stage(Grpo, make_engine(tiny_model(), "all"), scripted([]), num_iterations=2, scale_rewards="batch")
    assert [(update.examples, update.normaliser) for update in grpo.collect([], 1).updates] == [([], 0)] * 2


def test_the_weighted_kl_stays_finite_at_a_log_ratio_of_100(tiny_model):
    engine = make_engine(tiny_model(), "all")
    perturb(engine.adapters["actor"], size=1.0)
    (reply,) = sample(engine, [user("What?")], None, 4, 0.02)
    reply = replace(reply, logp=[logp - 100 for logp in score(engine, [reply], "actor")[0]])
    loss = partial(grpo_loss, objective=Objective(beta=0.1), sequence_ratio=False, weighted_kl=True)
    sums = engine.backward(Update("actor", [Example(reply, 0.0)], 1, loss=loss))
    assert 0 < sums.loss < float("inf")
    assert 0 < engine.adapters["actor"].grad.abs().max() < float("inf")
