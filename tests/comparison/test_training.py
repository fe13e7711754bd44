"""`binac compare` on recipes, with real runs of a tiny model."""

import json
import shutil
import signal
from functools import partial

import pytest

import binac_fast
from binac_fast import UserError, api
from binac_fast.cli import main
from binac_fast.config import read_settings
from binac_fast.runs.folder import read_log
from binac_fast.runs.settings import make_config
from tests import commands

REWARD = """
def varied(completions, **_):
    return [sum(map(ord, str(text))) % 3 / 2 for text in completions]
"""


@pytest.fixture
def recipes(tiny_model, tmp_path):
    """GRPO's recipe and Bi-NAC's, which extend one file."""
    (tmp_path / "reward.py").write_text(REWARD)
    shared = commands.small(tiny_model(), "ignored", steps=50, token_budget=200, task="largest", group_size=2)
    shared["reward"] = [f"{tmp_path}/reward.py:varied"]
    (tmp_path / "shared.toml").write_text("".join(f"{name} = {json.dumps(v)}\n" for name, v in shared.items()))
    (tmp_path / "grpo.toml").write_text("extends = 'shared.toml'\nmethod = 'grpo'\ngroup-size = 8\n")
    (tmp_path / "binac.toml").write_text("extends = 'shared.toml'\n")
    return [tmp_path / "grpo.toml", tmp_path / "binac.toml"]


def written(out):
    return {path: path.stat().st_mtime_ns for path in out.glob("*/*/*")}


def test_it_trains_continues_and_refuses_a_changed_recipe(recipes, tmp_path, monkeypatch, capsys):
    out = tmp_path / "out"
    command = ["compare", *map(str, recipes), "--out", str(out), "--first-seed", "7", "--seeds", "2", "--eval-controls"]

    class Interrupt:
        def on_step_end(self, args, state, control, **_):
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="the same command continues"):
        patch.setattr(api, "train", partial(api.train, callbacks=[Interrupt()]))
        binac_fast.compare(recipes[1], out=out, first_seed=7, eval_controls=True, quiet=True)
    assert len(read_log(out / "binac/seed-7", "metrics")) == 1
    with pytest.raises(UserError, match="before its end"):
        binac_fast.compare(out / "binac/seed-7", out=tmp_path / "tables")
    assert main(command) == 0

    whole = binac_fast.train(recipes[1], out=tmp_path / "whole", seed=7, eval_controls=True, quiet=True)
    assert len(whole.metrics) > 1 and read_log(out / "binac/seed-7", "samples") == read_log(whole.path, "samples")
    text, before = (out / "comparison.md").read_text(), written(out)
    assert text.split("![")[0] in capsys.readouterr().out and "(200 tokens)" in text

    again = binac_fast.compare(*recipes, out=out, first_seed=7, seeds=2, eval_controls=True, decode_rows=8, quiet=True)
    assert written(out) == before and (out / "comparison.md").read_text() == text
    row = next(row for row in again.runs if (row["at"], row["arm"], row["seed"]) == ("equal tokens", "binac", 7))
    for name in ("attempt_accuracy", "accuracy", "no_feedback_accuracy", "generated_tokens"):
        assert row[name] == whole.evaluations[-1][name]
    folders = [out / arm / f"seed-{seed}" for arm in ("grpo", "binac") for seed in (7, 8)]
    assert binac_fast.compare(*folders, out=tmp_path / "tables", quiet=True).arms == again.arms

    recipes[0].write_text("extends = 'shared.toml'\nmethod = 'grpo'\n")
    assert main(command) == 1
    error = capsys.readouterr().err
    assert str(recipes[0]) in error and "--group-size was 8 and is now 2" in error
    (tmp_path / "reward.py").write_text(REWARD.replace("% 3", "% 2"))
    with pytest.raises(UserError, match="the file that --reward names was edited"):
        binac_fast.compare(recipes[1], out=out, first_seed=7, eval_controls=True)
    assert written(out) == before


def test_a_signal_that_comes_as_a_run_ends_starts_no_other(recipes, tmp_path, monkeypatch):
    class Interrupt:
        def on_train_end(self, args, state, control, **_):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(api, "train", partial(api.train, callbacks=[Interrupt()]))
    assert main(["compare", str(recipes[0]), "--steps", "1", "--out", str(tmp_path / "out")]) == 128 + signal.SIGTERM
    assert [path.name for path in tmp_path.glob("out/grpo/*")] == ["seed-1"]


def test_a_run_that_earns_nothing_is_a_result(recipes, tmp_path):
    settings = {"reward": commands.constant, "patience": 2, "token_budget": 10**6, "out": tmp_path / "out", "seeds": 1}
    first = binac_fast.compare(recipes[0], quiet=True, **settings)
    assert first.arms[0]["accuracy"] == 0 and len(read_log(first.path / "grpo/seed-1", "metrics")) == 2
    assert binac_fast.compare(recipes[0], quiet=True, **settings).arms == first.arms


def test_runs_side_by_side_equal_those_in_turn(recipes, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("torch.get_num_threads", lambda: 2)
        binac_fast.compare(recipes[0], seeds=2, jobs=2, out=tmp_path / "out", quiet=True)
    alone = binac_fast.train(recipes[0], seed=2, out=tmp_path / "alone", quiet=True)
    samples = [read_log(tmp_path / f"out/grpo/seed-{seed}", "samples") for seed in (1, 2)]
    assert samples[0] != samples[1] == read_log(alone.path, "samples")


def test_rewards_without_an_accuracy_are_refused_after_the_first_run(recipes, tmp_path):
    with pytest.raises(UserError, match="give --accuracy-reward or --accuracy-threshold"):
        binac_fast.compare(*recipes, accuracy_threshold=None, steps=1, out=tmp_path / "out", quiet=True)
    assert len(list(tmp_path.glob("out/*/seed-*"))) == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["absent.toml"], "no recipe or run at absent.toml"),
        (["other/grpo.toml"], "rename one of"),
        (["fewer.toml"], "would be evaluated on different problems of largest"),
        (["--seeds", "0"], "at least 1"),
        (["--seed", "3"], "give --seeds and --first-seed"),
        (["--jobs", "0"], "--jobs must be"),
        (["--eval-sise", "3"], "did you mean 'eval_size'"),
        (["--eval-size", "0"], "give --eval-size above 0"),
        (["--task", "custom", "--data", "absent.jsonl"], "absent.jsonl"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(recipes, tmp_path, monkeypatch, capsys, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    shutil.copy(recipes[0], tmp_path / "other")
    (tmp_path / "fewer.toml").write_text("extends = 'grpo.toml'\neval-size = 3\n")
    assert main(["compare", *map(str, recipes), *flags]) == 1
    assert words in capsys.readouterr().err and not (tmp_path / "runs").exists()


@pytest.mark.parametrize("task", ["math", "mbpp", "gpqa"])
def test_each_ablation_changes_one_setting_of_the_papers_recipe(task):
    def settings(name):
        return make_config(read_settings(commands.ROOT / f"recipes/{name}-{task}.toml")).model_dump()

    changes = {"frozen-actor": {"actor": "frozen"}, "frozen-critic": {"critic": "frozen"}}
    for name, change in (changes | {"no-bilevel-term": {"utility_weight": 0}}).items():
        assert settings(f"ablations/{name}") == settings("binac-llama-3.2-1b") | change


def test_a_recipe_outranks_what_it_extends_and_a_circle_is_refused(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "base.toml").write_text("steps = 3\nlr = 0.1")
    (tmp_path / "sub/own.toml").write_text("extends = '../base.toml'\nepochs = 2")
    assert read_settings(tmp_path / "sub/own.toml") == {"lr": 0.1, "epochs": 2}
    (tmp_path / "a.toml").write_text("seed = 1\nlr = 1\nbeta = 1")
    (tmp_path / "b.toml").write_text("seed = 2\nlr = 2")
    (tmp_path / "both.toml").write_text("extends = ['a.toml', 'b.toml']\nlr = 3")
    assert read_settings(tmp_path / "both.toml") == {"seed": 2, "lr": 3, "beta": 1}
    (tmp_path / "base.toml").write_text("extends = 'sub/own.toml'")
    with pytest.raises(UserError, match="extends itself"):
        read_settings(tmp_path / "sub/own.toml")
