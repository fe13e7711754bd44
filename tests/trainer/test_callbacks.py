"""Callbacks that were written for transformers' Trainer."""

import json

import pytest
from transformers import TrainerCallback
from transformers.integrations import TensorBoardCallback, integration_utils

import binac_fast
from binac_fast.runs.folder import read_log
from tests.api.scripts import settings, weights


def test_a_callbacks_use_of_the_tokenizer_has_no_effect_on_the_run(tiny_model, tmp_path):
    class Meddling(TrainerCallback):
        def on_step_begin(self, args, state, control, processing_class, **_):
            assert len(processing_class("a b c d e f", truncation=True, max_length=2)["input_ids"]) == 2
            processing_class.chat_template = "{{ messages[0].content }}"
            args.template_arguments["mode"] = "changed"

    plain = binac_fast.train(**settings(tiny_model(), tmp_path / "plain"))
    run = binac_fast.train(**settings(tiny_model(), tmp_path / "run"), callbacks=Meddling())
    assert read_log(run.path, "samples") == read_log(plain.path, "samples") and weights(run) == weights(plain)


def test_args_has_transformers_fields_with_the_runs_values(tiny_model, tmp_path):
    seen = []

    class Reading(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            seen.extend([args.logging_steps, state.logging_steps, args.train_batch_size, args.world_size])
            seen.extend(
                [args.should_save, args.num_generations, args.group_size, args.to_sanitized_dict()["max_steps"]]
            )
            assert "judge_url" not in json.loads(args.to_json_string()) and args.parallel_mode.value == "not_parallel"

    binac_fast.train(**settings(tiny_model(), tmp_path, steps=1, eval_size=0), callbacks=Reading)
    assert seen == [1, 1, 6, 1, True, 3, 3, 1]


def test_transformers_tensorboard_callback_writes_the_runs_figures(tiny_model, tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.delenv("TENSORBOARD_LOGGING_DIR", raising=False)
    monkeypatch.setattr(integration_utils.logger, "warning", pytest.fail)
    given = settings(tiny_model(), tmp_path, accuracy_threshold=1)
    run = binac_fast.train(**given, callbacks=[TensorBoardCallback()])
    (file,) = run.path.rglob("events.out.tfevents.*")
    scalars = events.EventAccumulator(str(file)).Reload().Scalars
    for tag, lines in {"train/reward": run.metrics, "eval/accuracy": run.evaluations}.items():
        expected = {line["step"]: line[tag.partition("/")[2]] for line in lines}
        assert {event.step: event.value for event in scalars(tag)} == pytest.approx(expected)
