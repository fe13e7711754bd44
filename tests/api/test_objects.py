"""Data, rewards and callbacks as Python objects."""

import asyncio
import json
import sys
from functools import partial

import numpy as np
import pandas
import pytest
import torch
from datasets import Dataset, DatasetDict
from transformers import EarlyStoppingCallback, TrainerCallback

import binac_fast
from binac_fast import UserError
from binac_fast.cli import main
from binac_fast.data.order import fingerprint
from binac_fast.data.split import wording
from binac_fast.rewards import math_reward
from binac_fast.runs.folder import read_log
from binac_fast.runs.settings import make_config
from binac_fast.runs.stored import storable
from binac_fast.trainer.problems import read_task
from tests import commands
from tests.api.scripts import SYSTEM, rows, settings, weights
from tests.commands import varied


def problems(data, **more):
    return read_task(make_config({"data": data, "reward": varied, "device": "cpu"} | more), training=True)


def test_a_trl_script_trains_inside_a_notebooks_event_loop(tiny_model, tmp_path):
    seen = []

    def scaled(factor):
        def reward(completions, question, **_):
            seen.append((completions[0], question[0]))
            return [factor * score for score in varied(completions)]

        return reward

    async def remote(completions, **_):
        await asyncio.sleep(0)
        return [0.25] * len(completions)

    def constant(completions, value):
        return [value] * len(completions)

    data = Dataset.from_list([{"question": row["prompt"]} for row in rows()])
    data = data.map(lambda row: {"prompt": [SYSTEM, {"role": "user", "content": row["question"]}]})
    rewards = [scaled(1), second := scaled(2), remote, partial(constant, value=0.5), "tests.commands:varied"]

    async def cell():
        given = settings(tiny_model(), tmp_path / "run", data=data, reward=rewards, accuracy_reward=second)
        return binac_fast.train(**given | {"method": "binac", "max_feedback_tokens": 3, "group_size": 2})

    run = asyncio.run(cell())
    line = run.metrics[0]
    chance = line["rewards/varied/mean"]
    means = [line[f"rewards/{name}/mean"] for name in ("reward_1", "reward_2", "remote", "constant")]
    assert chance > 0 and means == pytest.approx([chance, 2 * chance, 0.25, 0.5])
    assert line["reward"] == pytest.approx(4 * chance + 0.75)
    assert seen[0][0][0]["role"] == "assistant" and seen[0][1].startswith("What is")
    assert read_log(run.path, "samples")[0]["messages"][0] == SYSTEM
    assert json.loads((run.path / "config.json").read_text())["accuracy_reward"] == "reward_2"


def test_every_form_of_data_gives_the_problems_of_a_file(tmp_path):
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows())))
    expected, dataset = problems(file), Dataset.from_list(rows())
    renamed = dataset.rename_column("prompt", "x").with_transform(lambda b: {"prompt": b["x"], "answer": b["answer"]})
    shuffled = Dataset.from_list(rows()[::-1]).select(range(11, -1, -1))
    forms = rows(), tuple(rows()), dataset, dataset.with_format("torch"), dataset.to_iterable_dataset(), renamed
    for data in (*forms, shuffled, DatasetDict(train=dataset), pandas.DataFrame(rows())):
        task = problems(data)
        assert (task.train, task.test) == (expected.train, expected.test)
    task = problems(rows(), eval_data=Dataset.from_list(rows(3, first=50)))
    assert len(task.train) == 12 and sorted(p.columns["answer"] for p in task.test) == ["51", "52", "53"]


def test_columns_without_a_lasting_text_do_not_stop_a_resume():
    def built():
        return [row | {"check": lambda: 0, "thing": object(), "words": {"a", "b"}} for row in rows()]

    first, second = problems(built()), problems(built())
    assert fingerprint(first.train) == fingerprint(second.train) != fingerprint(problems(rows()).train)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": []}, "data has no rows"),
        ({"data": ["a", "b"]}, "data, row 1: a row must be a dict"),
        ({"data": [*rows(), {"prompt": ""}]}, "data, row 13: the prompt is missing"),
        ({"data": iter(rows())}, "a Dataset or a list of dicts, not a list_iterator"),
        ({"eval_data": DatasetDict(a=Dataset.from_list(rows()), b=Dataset.from_list(rows()))}, r"eval_data\['test'\]"),
        ({"reward": [varied, 3]}, "reward takes functions and their names, not 3"),
        ({"reward": lambda completions, gold: 0}, "needs a column `gold`"),
        ({"reward": "no_such_package.rewards:f"}, "no_such_package.rewards is neither installed"),
        ({"reward": "tests.commands:nothing"}, "has no function 'nothing'"),
        ({"accuracy_reward": commands.constant}, "constant is not among"),
        ({"model": torch.nn.Linear(1, 1)}, "not an object of type Linear"),
        ({"callbacks": [3]}, "TrainerCallbacks and functions, not 3"),
        ({"callbacks": type("Late", (TrainerCallback,), {"on_substep_end": lambda *_: 0})}, "Late has on_substep_end"),
    ],
)
def test_a_wrong_object_is_named_before_a_folder_is_made(tiny_model, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        binac_fast.train(**settings(tiny_model(), tmp_path / "run") | changes)
    assert not (tmp_path / "run").exists()


def test_a_built_in_grader_is_stored_by_its_name():
    config = make_config({"data": rows(), "reward": [math_reward, varied], "device": "cpu"})
    assert storable(config)["reward"] == ["math_reward", "<python>:varied"]


def test_a_run_on_objects_resumes_evaluates_and_solves(tiny_model, tmp_path):
    whole = binac_fast.train(**settings(tiny_model(), tmp_path / "whole", steps=3))
    out = (run := binac_fast.train(**settings(tiny_model(), tmp_path / "run"))).path
    again = {"out": run, "resume": True, "steps": 3, "quiet": True}

    with pytest.raises(UserError, match=r"give data=\.\.\. and reward=varied again"):
        binac_fast.train(**again)
    with pytest.raises(UserError, match=r"--reward .*constant.*trained with .*varied"):
        binac_fast.train(**again, data=rows(), reward=commands.constant)
    with pytest.raises(UserError, match="problems are not those"):
        binac_fast.train(**again, data=rows(13), reward=varied)
    resumed = binac_fast.train(**again, data=Dataset.from_list(rows()), reward=varied)
    assert weights(resumed) == weights(whole) and "edited" not in resumed.metrics[-1]

    with pytest.raises(UserError, match="give reward=varied again"):
        binac_fast.evaluate(out, data=rows(), quiet=True)
    result = binac_fast.evaluate(out, data=rows(), reward=f"{commands.__file__}:varied", quiet=True)
    assert result.metrics["reward"] == whole.evaluations[-1]["reward"]
    assert binac_fast.evaluate(out, eval_data=rows(3, 50), reward=varied, quiet=True).metrics["problems"] == 3
    assert [turn["role"] for turn in binac_fast.solve("What is 1 + 1?", out, quiet=True)] == ["attempt"]
    assert main(["export", str(out), "--output", str(tmp_path / "export"), "--no-merge"]) == 0


@pytest.mark.parametrize("method", ["grpo", "fcp"])
def test_problems_that_were_trained_on_are_not_held_out_of_other_data(tiny_model, tmp_path, method):
    def key(row):
        return wording(row["prompt"])

    more = {"offline_steps": 0} if method == "fcp" else {}
    run = binac_fast.train(**settings(tiny_model(), tmp_path / "run", data=rows(20), method=method, **more))
    logged = str([line["messages"] for line in read_log(run.path, "samples") if line["split"] == "train"])
    seen = [row for row in rows(20) if row["prompt"] in logged]
    # Of these 20, the two with the lowest hashes are held out: the run's own first, and one that it trained on.
    first, lowest = min(rows(20), key=key), min(seen, key=key)
    changed = [first, lowest, *[row for row in rows(200, 100) if key(row) > key(lowest)][:18]]
    evaluate = partial(binac_fast.evaluate, run, reward=varied, quiet=True)

    assert len(seen) == 4 and len(problems(changed).test) == 2
    result = evaluate(data=changed)
    assert result.metrics["problems"] == 1 and first["prompt"] in result.samples[0]["messages"][-1]["content"]
    assert evaluate(data=rows(20)).metrics["problems"] == 2
    for name in ("data", "eval_data"):
        with pytest.raises(UserError, match="trained on every problem"):
            evaluate(**{name: seen})
    assert evaluate(eval_data=rows(20), eval_size=20).metrics["problems"] == 16


def test_a_stored_module_is_code_that_needs_trust(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "our_package").mkdir()
    (tmp_path / "our_package/__init__.py").write_text("open('imported', 'w').close()")
    (tmp_path / "our_package/scores.py").write_text("from tests.commands import varied")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    run = binac_fast.train(**settings(tiny_model(), "run", reward="our_package.scores:varied", steps=0))
    assert json.loads((run.path / "config.json").read_text())["reward"] == ["our_package.scores:varied"]
    evaluate = partial(binac_fast.evaluate, "run", data=rows(), quiet=True)

    def forget():
        (tmp_path / "imported").unlink()
        del sys.modules["our_package"], sys.modules["our_package.scores"]

    forget()
    assert evaluate().metrics["reward"] == run.evaluations[0]["reward"]
    forget()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(UserError, match=r"would run the code in our_package\.scores:varied .*--trust-run"):
        evaluate()
    assert not (tmp_path / "imported").exists()
    evaluate(trust_run=True)
    forget()


class Recorder(TrainerCallback):
    def __init__(self):
        self.events, self.logs = [], []
        for event in ("train_begin", "epoch_begin", "step_begin", "epoch_end", "evaluate", "save", "train_end"):
            setattr(self, f"on_{event}", partial(self.note, event))

    def note(self, event, args, state, control, **_):
        self.events.append(f"{event} {state.global_step}")
        self.args, self.state = args, state

    def on_log(self, args, state, control, logs=None, **_):
        self.logs.append(logs)

    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step == 1
        control.should_evaluate = state.global_step == 2
        control.should_training_stop = state.global_step == 3


def test_a_callback_sees_each_step_and_evaluation_and_steers_the_run(tiny_model, tmp_path):
    given = settings(tiny_model(), tmp_path / "run", data=rows(4), eval_data=rows(2, 50), steps=9, keep_checkpoints=9)
    run = binac_fast.train(**given, callbacks=[recorder := Recorder()])
    assert ", ".join(recorder.events) == (
        "train_begin 0, evaluate 0, epoch_begin 0, step_begin 0, save 1, step_begin 1, epoch_end 2, evaluate 2, "
        "save 2, epoch_begin 2, step_begin 2, evaluate 3, save 3, epoch_end 3, train_end 3"
    )
    assert [logs["reward"] for logs in recorder.logs if "reward" in logs] == [line["reward"] for line in run.metrics]
    assert [logs["eval_reward"] for logs in recorder.logs if "eval_reward" in logs] == [
        line["reward"] for line in run.evaluations
    ]
    assert len(list((run.path / "checkpoints").iterdir())) == 4
    assert (recorder.args.output_dir, recorder.args.num_generations, recorder.state.epoch) == (str(run.path), 3, 1.5)

    resumed = binac_fast.train(**given, resume=True, callbacks=lambda logs: np.mean(logs["step"]) == 4)
    assert [line["step"] for line in resumed.metrics] == [1, 2, 3, 4]


def test_transformers_early_stopping_works(tiny_model, tmp_path):
    def falling(completions, trainer_state, **_):
        return [0.1 * score - trainer_state.global_step for score in varied(completions)]

    given = settings(tiny_model(), tmp_path / "run", reward=falling, steps=9, eval_every=1)
    assert len(binac_fast.train(**given, callbacks=[EarlyStoppingCallback(2)]).metrics) == 2


def test_a_callbacks_error_is_its_own_and_loses_no_step(tiny_model, tmp_path):
    with pytest.raises(KeyError, match="no such metric"):
        binac_fast.train(**settings(tiny_model(), tmp_path, eval_size=0), callbacks=lambda logs: logs["no such metric"])
    assert (tmp_path / "checkpoints/step-000001").is_dir()
