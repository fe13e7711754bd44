"""SDPO against TRL's experimental trainer: equal replies, rewards and feedback give equal prompts and gradients."""

import pytest
import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoTokenizer

import binac_fast
from binac_fast import UserError
from binac_fast.engine import learner
from binac_fast.methods.sdpo.method import Sdpo
from binac_fast.problem import Problem
from binac_fast.runs.settings import make_config
from binac_kernels import token_logprobs
from tests.commands import small
from tests.environments.scripted import Scripted, in_order
from tests.methods.staging import Staged, assert_same_update, descend, of_role, scripted, stage
from tests.methods.test_grpo import GROUP, LONGEST, PROBLEMS, TEMPERATURE, copy_weights
from tests.tiny import make_engine, peft_twin

# Groups with two right replies, one, none, and none with equal rewards. In that one, a reply has no feedback either.
REWARDS = [1.0, 0.0, 1.0, 0.2, 1.0, 0.6, -1.0, 0.5, 0.0, 0.0, 0.0, 0.0]
NOTES = ["", "Too low.", "", "", "", "No {solution}.", "Again", "", "What?", "It is 12.", "", "7"]
LENGTHS = [2, 6, 4, 1, 6, 6, 6, 4, 5, 2, 3, 6]  # the longest are cut off
SHARED = (
    *("distillation_weight", "include_environment_feedback", "teacher_model_kind"),
    *("reprompt_template", "solution_template", "feedback_template"),
)
OPTIONS = [
    {},
    {"distillation_weight": 1.0, "teacher_model_kind": "live", "distillation_is_clip": 1.05},
    {"distillation_weight": 0.0},
    {"distillation_weight": 0.5, "teacher_model_kind": "base", "loss_type": "grpo", "mask_truncated_completions": True},
    {"loss_type": "dr_grpo", "scale_rewards": "none", "use_successful_as_teacher": False},
    {"importance_sampling_level": "sequence", "epsilon": 0.05, "environment_feedback_only_without_solution": True},
    {"include_environment_feedback": False, "dont_reprompt_on_self_success": False, "success_reward_threshold": 0.5},
]


def engine_with_teacher(folder, **options):
    engine = make_engine(folder, "all", micro_batch_tokens=128, **options)
    engine.adapters["teacher"] = engine.adapters.pop("critic")
    return engine


def collect(engine, **options):
    def reward(completions, **_):
        return [next(graded) for _ in completions]

    graded = iter(zip(REWARDS, NOTES, strict=True))
    sizes = {"group_size": GROUP, "max_new_tokens": LONGEST, "temperature": TEMPERATURE}
    sdpo = stage(Sdpo, Staged(engine, LENGTHS), reward, **sizes, **options)
    return sdpo.config, sdpo.collect(PROBLEMS, 1)


def trl_batch(folder, out, engine, config, replies, options):
    """TRL grades a batch that we sampled, and builds its teacher's prompts. Where our defaults differ it gets ours."""
    sdpo, datasets = pytest.importorskip("trl.experimental.sdpo"), pytest.importorskip("datasets")
    sizes = {"num_generations": GROUP, "max_completion_length": LONGEST, "per_device_train_batch_size": len(replies)}
    plain = {"gradient_checkpointing": False, "bf16": False, "use_cpu": True, "report_to": "none"}
    settings = {name: getattr(config, name) for name in SHARED} | options
    model = peft_twin(folder, engine)
    trainer = sdpo.SDPOTrainer(
        model,
        scripted(REWARDS),
        sdpo.SDPOConfig(str(out), temperature=TEMPERATURE, **sizes, **plain, **settings),
        datasets.Dataset.from_dict({"prompt": [problem.messages for problem in PROBLEMS]}),
        processing_class=AutoTokenizer.from_pretrained(folder, padding_side="left"),
    )
    if config.teacher_model_kind == "ema":
        weights = {name: tensor.cpu() for name, tensor in engine.adapters["teacher"].tensors().items()}
        set_peft_model_state_dict(model, weights, adapter_name="teacher")
    trainer._generate = lambda prompts: (prompts, [list(reply.ids) for reply in replies])
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    rows = [{"prompt": reply.messages, "privileged_context": note} for reply, note in zip(replies, NOTES, strict=True)]
    return trainer, trainer._prepare_training_batch(rows)


@pytest.mark.parametrize("iterations", [1, 2], ids=["on-policy", "off-policy"])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(map(str, options.values())) or "defaults")
def test_prompts_loss_and_gradient_are_trls(tiny_model, tmp_path, options, iterations):
    options, engine = options | {"num_iterations": iterations}, engine_with_teacher(tiny_model(), dtype="float32")
    config, rollout = collect(engine, **options)
    replies = of_role(rollout, "attempt")
    trainer, batch = trl_batch(tiny_model(), tmp_path, engine, config, replies, options)

    taught = batch["self_distillation_mask"].bool() & batch["completion_mask"].any(1) & bool(config.distillation_weight)
    rows = zip(batch["teacher_input_ids"][taught], batch["teacher_attention_mask"][taught].bool(), strict=True)
    ours = [[*turn.context.ids, *turn.ids] for turn in of_role(rollout, "teacher")]
    assert ours == [ids[mask].tolist() for ids, mask in rows]
    assert bool(ours) == bool(config.distillation_weight) and len(ours) < len(replies)

    if iterations > 1:
        descend(engine, rollout.updates[0], 0.001)
        copy_weights(engine.adapters["actor"], trainer.model)
    assert_same_update(engine, rollout.updates[-1], trainer.model, trainer.compute_loss(trainer.model, batch))


def test_an_update_makes_one_pass_over_the_head_for_the_actor_and_one_for_the_teacher(tiny_model, monkeypatch):
    engine, rows = engine_with_teacher(tiny_model()), []
    _, rollout = collect(engine, importance_sampling_level="sequence")

    def counting(hidden, *arguments, **options):
        rows.append(len(hidden))
        return token_logprobs(hidden, *arguments, **options)

    monkeypatch.setattr(learner, "token_logprobs", counting)
    monkeypatch.delattr(learner, "policy_loss")
    sums = engine.backward(rollout.updates[0])
    assert sum(rows) == sums.tokens + sum(len(turn.ids) for turn in of_role(rollout, "teacher"))
    assert (sums.examples, sums.dropped, sums.advantaged) == (11, 1, 11)  # one has neither advantage nor feedback


def taught(rewards, *replies, diagnose=None, **settings):
    policy = Scripted(in_order(*replies))
    sdpo = stage(Sdpo, policy, scripted(rewards), group_size=len(rewards), diagnose=diagnose, **settings)
    return sdpo.collect([Problem("Q {feedback}")], 1)


def test_the_teacher_reads_a_right_sibling_without_its_thought_and_a_wrong_replys_diagnostics():
    result = taught(
        [0.0, 1.0, None], "a", "<think>hm</think>b", "c", diagnose=lambda _, texts: [f"{t}?" for t in texts]
    )
    (turn,) = of_role(result, "teacher")
    assert (turn.parent, turn.ids) == (result.samples[0], result.samples[0].ids)
    assert turn.messages[-1]["content"] == (
        "Q {feedback}\n\nThis answer is correct:\nb\n\nA check of a wrong answer said:\na?\n\nWrite a correct answer."
    )
    assert result.metrics["self_distillation/reprompt_sample_fraction"] == [True, False, False]


@pytest.mark.parametrize(("note", "kept"), [("Wrong.", 2), ("", 0)])
def test_dynamic_sampling_keeps_a_group_that_only_has_feedback(note, kept):
    result = taught([0.0, 0.0], "a", diagnose=lambda _, texts: [note] * len(texts), dynamic_sampling=True)
    assert len(result.updates[0].examples) == kept


def test_feedback_alone_trains_the_actor_and_the_teacher_follows_it(tiny_model, tmp_path):
    def wrong(completions, **_):
        return [(0.0, "It is 12.")] * len(completions)

    settings = {"method": "sdpo", "steps": 1, "teacher_update_rate": 0.25, "patience": 1, "reward": wrong}
    run = binac_fast.train(quiet=True, **small(tiny_model(), tmp_path) | settings)
    actor, teacher = (load_file(run.path / f"adapters/{n}/adapter_model.safetensors") for n in ("actor", "teacher"))
    for name in (name for name in actor if "lora_B" in name):
        assert actor[name].any()
        torch.testing.assert_close(teacher[name], actor[name] / 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reprompt_template": "{prompt}{solution}"}, "--reprompt-template must hold {feedback}"),
        ({"use_successful_as_teacher": False, "include_environment_feedback": False}, "the teacher needs"),
        ({"task": "guess"}, "--method sdpo plays one"),
        ({"distillation_mode": "topk_logits"}, "unknown setting 'distillation_mode'"),
    ],
)
def test_what_it_cannot_do_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        make_config({"method": "sdpo", "device": "cpu"} | settings)
