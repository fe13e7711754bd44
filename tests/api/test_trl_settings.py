"""The settings that a user of TRL looks for, against TRL, transformers and PEFT."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, get_scheduler

import binac_fast
from binac_fast import UserError
from binac_fast.config.trl import RENAMED
from binac_fast.methods import config_class
from binac_fast.runs.folder import read_log
from binac_fast.runs.settings import given_settings, make_config
from binac_fast.trainer.optimizer import schedule
from tests.api.scripts import rows, settings, weights


@pytest.mark.parametrize("targets", [{"q_proj", "v_proj"}, ["layers.1.mlp.up_proj"], r".*\.0\.self_attn\.[ko]_proj"])
def test_target_modules_train_what_peft_would_adapt(tiny_model, tmp_path, targets):
    given = settings(tiny_model(), tmp_path / "run", method="binac", target_modules=targets, weight_decay=0.1)
    run = binac_fast.train(**given | {"eval_size": 0, "max_feedback_tokens": 3, "group_size": 2})
    peft = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model()), LoraConfig(target_modules=targets))
    for adapter in ("actor", "critic"):
        stored = load_file(run.path / "adapters" / adapter / "adapter_model.safetensors")
        assert stored.keys() == get_peft_model_state_dict(peft).keys()
        assert all(tensor.any() for tensor in stored.values())


def test_target_modules_last_through_a_resume_and_must_fit_a_starting_adapter(tiny_model, tmp_path):
    given = settings(tiny_model(), tmp_path / "run", target_modules=["v_proj", "q_proj"], eval_size=0)
    whole = binac_fast.train(**given | {"out": tmp_path / "whole"})
    binac_fast.train(**given | {"steps": 1})
    assert weights(binac_fast.train(**given | {"target_modules": ["q_proj", "v_proj"]}, resume=True)) == weights(whole)
    for changes, message in [
        ({"resume": True, "target_modules": "all-linear"}, "cannot resume this run with --target-modules"),
        ({"init_adapter": whole.path / "adapters/actor", "target_modules": "q_proj"}, "differ in .*v_proj"),
        ({"target_modules": ["q_proj", "lm_head"]}, "'lm_head' matches no layer .* q_proj, k_proj"),
        ({"target_modules": []}, "is empty"),
    ]:
        with pytest.raises(UserError, match=message):
            binac_fast.train(**given | ({} if "resume" in changes else {"out": tmp_path / "new"}) | changes)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}])
def test_top_k_and_top_p_reach_the_sampler(tiny_model, tmp_path, narrow):
    run = binac_fast.train(**settings(tiny_model(), tmp_path, steps=1, problems=1, eval_size=0, **narrow))
    assert len({line["reply"] for line in read_log(run.path, "samples")}) == 1


def test_an_epoch_shows_each_problem_once_and_can_be_extended(tiny_model, tmp_path):
    data = [*rows(6), {"prompt": "too long " * 600}]
    given = settings(tiny_model(), tmp_path, data=data, eval_data=rows(1, 50), eval_size=0, steps=None, epochs=1)
    del given["steps"]
    run = binac_fast.train(**given)
    prompts = [line["messages"][0]["content"] for line in read_log(run.path, "samples")]
    assert sorted(prompts) == sorted(row["prompt"] for row in rows(6) * 3)
    assert json.loads((run.path / "config.json").read_text())["steps"] == 3

    assert len(binac_fast.train(**given | {"epochs": 1.5}, resume=True).metrics) == 5
    with pytest.raises(UserError, match="--epochs 1, or 3 steps: the run is at step 5"):
        binac_fast.train(**given, resume=True)
    del given["epochs"]
    assert len(binac_fast.train(**given, steps=6, resume=True).metrics) == 6


def test_a_keyword_outranks_the_files_other_way_to_say_it(tmp_path):
    (file := tmp_path / "s.toml").write_text("epochs = 2\nwarmup-steps = 7")
    config = make_config(given_settings(file, {"steps": 30, "warmup_ratio": 0.1, "device": "cpu"}))
    assert (config.epochs, config.steps, config.warmup) == (None, 30, 3)
    with pytest.raises(UserError, match="give --steps or --epochs, not both"):
        given_settings(None, {"steps": 3, "epochs": 1})


@pytest.mark.parametrize(("ratio", "steps", "warmup"), [(0.1, 25, 3), (0.07, 100, 7), (1.0, 4, 4)])
def test_the_warmup_ratio_is_a_share_of_the_steps(ratio, steps, warmup):
    config = make_config({"warmup_ratio": ratio, "steps": steps, "lr_schedule": "cosine", "device": "cpu"})
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    (theirs,) = get_scheduler("cosine", optimizer, warmup, steps).lr_lambdas
    # Theirs spends its first step at a rate of 0.
    expected = [theirs(step if step < warmup else step - 1) if step != warmup else 1 for step in range(1, steps + 1)]
    assert [schedule(config, step) for step in range(1, steps + 1)] == pytest.approx(expected)


def test_each_of_trls_names_leads_to_one_of_ours():
    ours = config_class("grpo").model_fields.keys()
    assert set(RENAMED.values()) - ours == {"quiet"} and not RENAMED.keys() & ours


def test_all_of_a_scripts_trl_names_are_answered_at_once():
    with pytest.raises(
        UserError, match=r"'num_generations'.*use 'group_size'.*'r'.*'lora_rank'.*unknown setting 'bf16'"
    ):
        make_config({"num_generations": 4, "r": 8, "bf16": True, "report_to": "none"})
