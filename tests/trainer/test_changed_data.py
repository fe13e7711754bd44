"""Resuming and evaluating a run on problems that are not those it was saved with."""

import json

import pytest
from safetensors.torch import load_file

import binac_fast
from binac_fast import UserError
from binac_fast.cli import main
from binac_fast.data.split import wording
from binac_fast.runs.folder import read_log
from tests.commands import small, varied


def write(path, numbers, answer="1"):
    rows = [{"prompt": f"What is {n}?", "other": f"Say {n}.", "answer": answer} for n in numbers]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def asked(samples, split):
    return {sample["messages"][0]["content"] for sample in samples if sample["split"] == split}


@pytest.fixture
def run(tiny_model, tmp_path):
    data = write(tmp_path / "rows.jsonl", range(20))
    return binac_fast.train(**small(tiny_model(), tmp_path / "run", method="grpo", data=data, steps=3)).path


def test_the_change_is_named_and_nothing_is_written(run, tmp_path):
    before = {file: file.read_bytes() for file in run.rglob("*.*") if file.is_file()}
    for numbers, answer, change in [
        (range(30), "1", "18 training problems have become 27; 2 evaluation problems have become 3"),
        (range(100, 120), "1", r"no problem now has the logged prompt 'What is \d+\?'"),
        (range(20), "2", "an answer"),
    ]:
        write(tmp_path / "rows.jsonl", numbers, answer)
        with pytest.raises(UserError, match=f"{change}.*--accept-changed-data"):
            binac_fast.train(out=run, resume=True, steps=4)
    assert {file: file.read_bytes() for file in before} == before


def test_the_flag_is_needed_once_and_nothing_trained_on_is_held_out(run, tmp_path, capsys):
    trained = asked(read_log(run, "samples"), "train")
    lowest = min(trained, key=wording)  # the split holds out the lowest hashes, so now this one
    numbers = [n for n in range(1000) if wording(f"What is {n}?") >= wording(lowest)][:30]
    write(tmp_path / "rows.jsonl", numbers)
    assert main(["train", "--out", str(run), "--resume", "--steps", "4", "--accept-changed-data"]) == 0
    shown = capsys.readouterr().out
    assert "The problems have changed: 18 training problems have become 27" in shown
    assert "After:" in shown and "Before:" not in shown  # that was on other problems
    resumed = binac_fast.train(out=run, resume=True, steps=5)
    assert [line.get("edited") for line in resumed.metrics] == [None, None, None, ["data"], None]
    assert load_file(run / "checkpoints/step-000005/optimizer.safetensors")["actor.step"] == 5
    held_out = asked([line for line in read_log(run, "samples") if line["step"] > 3], "eval")
    assert held_out and held_out.isdisjoint(trained) and len(held_out) < 3
    assert "accept_changed_data" not in (run / "config.json").read_text()


def test_the_flag_lets_the_data_be_read_another_way(run):
    for change in ({"column": "prompt=other"}, {"raw_prompts": True}):
        with pytest.raises(UserError, match="cannot resume this run with"):
            binac_fast.train(out=run, resume=True, steps=4, **change)
    binac_fast.train(out=run, resume=True, steps=4, column="prompt=other", accept_changed_data=True)
    assert read_log(run, "samples")[-1]["messages"][0]["content"].startswith("Say")


def test_evaluating_on_the_training_file_leaves_out_what_was_trained_on(run, tmp_path, capsys):
    trained = asked(read_log(run, "samples"), "train")
    result = binac_fast.evaluate(run, eval_data=tmp_path / "rows.jsonl", eval_size=20)
    assert result.metrics["problems"] == 14 and asked(result.samples, "eval").isdisjoint(trained)
    assert "left out: 6 that the run has trained on" in capsys.readouterr().out


def test_another_task_brings_its_own_lengths(run, tmp_path):
    rows = tmp_path / "gsm8k.jsonl"
    rows.write_text(json.dumps({"question": "What is 1 + 1?", "answer": "Add.\n#### 2"}))
    given = {"task": "gsm8k", "eval_data": rows, "device": "cpu"}
    assert [line["tokens"] for line in binac_fast.evaluate(run, **given).samples] == [128]  # the run's limit was 5
    assert [line["tokens"] for line in binac_fast.evaluate(run, max_new_tokens=7, **given).samples] == [7]


def test_a_threshold_goes_only_with_the_reward_that_it_was_set_for(tiny_model, tmp_path):
    run = binac_fast.train(**small(tiny_model(), tmp_path, method="grpo", steps=0, accuracy_threshold=0.5))
    assert binac_fast.evaluate(run, reward=varied).metrics["accuracy"] == run.evaluations[0]["accuracy"]
    assert "accuracy" not in binac_fast.evaluate(run, reward=lambda completions: [0.7] * len(completions)).metrics
