import itertools
import json
import random

import pytest

import binac_fast
from binac_fast import UserError
from binac_fast.cli import main
from binac_fast.config import read_settings
from binac_fast.methods.binac.config import REVISION
from binac_fast.runs.folder import read_log
from binac_fast.runs.settings import make_config
from binac_fast.runs.stored import open_trained, storable
from binac_fast.trainer.display import Display
from binac_fast.trainer.evaluation import interval, pass_at
from tests.commands import ROOT, small


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    return binac_fast.train(**small(tiny_model(), tmp_path_factory.mktemp("run"), lr=0.01, eval_size=12))


def test_the_interval_is_wilsons():
    assert interval([1] * 81 + [0] * 182, 1) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe 1998, table II
    assert interval([0] * 20, 1) == pytest.approx((0, 0.1611), abs=1e-4)


def test_the_interval_covers_the_truth_when_a_problems_samples_are_alike():
    rng, covered = random.Random(0), 0
    for _ in range(400):
        chances = [rng.betavariate(0.3, 0.7) for _ in range(60)]
        low, high = interval([sum(rng.random() < p for _ in range(8)) / 8 for p in chances], 8)
        covered += low <= 0.3 <= high
    assert 0.92 < covered / 400 < 0.98


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_counts_the_subsets_with_a_right_answer(k):
    subsets = list(itertools.combinations(range(5), k))
    expected = sum(min(subset) < right for right in (0, 2, 5) for subset in subsets) / len(subsets) / 3
    assert pass_at(k, 5, [0, 2, 5]) == pytest.approx(expected)


def test_eval_repeats_the_runs_own_last_evaluation(run):
    logged = [line["reply"] for line in read_log(run.path, "samples") if (line["step"], line["split"]) == (2, "eval")]
    result = binac_fast.evaluate(run.path)
    assert [line["reply"] for line in result.samples] == logged
    assert result.metrics["accuracy"] == run.evaluations[-1]["accuracy"]
    assert [line["reply"] for line in binac_fast.evaluate(run.path / "checkpoints/step-000000").samples] != logged


def test_the_command_reports_rounds_controls_and_pass_at_k(run, tmp_path, capsys):
    flags = ["--eval-samples", "4", "--eval-rounds", "2", "--eval-controls", "--save", str(tmp_path / "out.json")]
    assert main(["eval", str(run.path), *flags]) == 0
    shown, metrics = capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())["metrics"]
    for name in ("pass@4", "attempt_pass@2", "round_1_accuracy", "no_feedback_accuracy", "swapped_feedback_accuracy"):
        assert f"{name:28}{metrics[name]:.3f}" in shown
    assert metrics["pass@1"] == pytest.approx(metrics["attempt_accuracy"] + metrics["fixed"] - metrics["broken"])
    assert main(["eval", str(run.path), *flags]) == 1  # the file is not overwritten


def test_solve_shows_the_three_turns(run, capsys):
    turns = binac_fast.solve("What is [bold]2[/bold] + 2?", run.path)
    assert [(turn["role"], turn["adapter"]) for turn in turns] == [
        ("attempt", "actor"),
        ("feedback", "critic"),
        ("revision", "actor"),
    ]
    assert "What is [bold]2[/bold] + 2?" in capsys.readouterr().out


def test_a_models_text_cannot_drive_the_terminal(capsys):
    Display().say("a\x1b[2Jb\rc")
    assert capsys.readouterr().out == "a\\x1b[2Jb\\rc\n"


def test_another_task_does_not_inherit_the_first_ones_defaults(run):
    config, _ = open_trained(run.path, {"task": "gsm8k", "device": "cpu"})
    assert (config.revision_template, config.reward, config.temperature) == (REVISION, [], 1.0)
    assert config.lr == 0.01  # the user's own choice stays


@pytest.mark.parametrize(
    ("method", "name"),
    [
        *[("grpo", name) for name in ("data", "eval_data", "init_adapter")],
        *[("binac", "init_critic"), ("nlac", "init_critic"), ("fcp", "triples_file")],
    ],
)
def test_paths_are_stored_absolute_and_other_text_as_it_is(tmp_path, monkeypatch, method, name):
    monkeypatch.chdir(tmp_path)
    for file in ("mine.py", "judge"):
        (tmp_path / file).touch()
    others = {"reward": ["mine.py:score", "judge"], "judge_model": "judge", "judge_url": "http://localhost"}
    stored = storable(make_config({"method": method, name: "mine.py", **others}))
    absolute = str(tmp_path.resolve() / "mine.py")
    assert (stored[name], stored["reward"], stored["judge_model"]) == (
        absolute,
        [f"{absolute}:score", "judge"],
        "judge",
    )


def test_a_run_is_not_used_with_another_model(run, tiny_model):
    with pytest.raises(UserError, match="cannot use this run with --model"):
        binac_fast.evaluate(run.path, model=tiny_model("qwen2"))


@pytest.mark.parametrize("command", [["eval", "--eval-size", "2"], ["solve", "Why?"]])
def test_a_command_says_whose_answers_it_shows(run, tiny_model, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/latest").symlink_to(run.path)
    untrained, actor = ["--model", str(tiny_model()), "--max-new-tokens", "2"], "runs/latest/adapters/actor"
    for flags, line in [
        ([], "Adapters from runs/latest"),
        (untrained, "No adapters: the untrained model"),
        ([*untrained, "--init-adapter", actor], f"Adapters from {actor}"),
    ]:
        assert main([*command, *flags]) == 0
        shown = capsys.readouterr().out
        assert line in shown.splitlines() and "to train on" not in shown


@pytest.mark.parametrize(
    ("name", "cause"),
    [("out", "--out is for training"), ("init_adapter", "trained without it"), ("init_critic", "trained without it")],
)
def test_a_folder_that_would_be_ignored_is_refused(run, name, cause):
    with pytest.raises(UserError, match=cause):
        binac_fast.evaluate(run.path, **{name: run.path / "adapters/actor"})


def test_the_base_model_judges_by_default_and_a_missing_verdict_is_no_zero(tiny_model, tmp_path):
    settings = small(tiny_model(), tmp_path, judge_max_tokens=4, judge_critiques=True, steps=1) | {"reward": ["judge"]}
    (line,) = binac_fast.train(**settings).metrics
    assert line["reward"] is None
    assert line["grader_errors"] >= 20


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*-*-*.toml")), ids=lambda path: path.stem)
def test_each_recipe_loads_and_matches_its_name(recipe):
    config = make_config(read_settings(recipe))
    assert recipe.stem == f"{config.method}-{config.model}-{config.task}"


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes/study").glob("*.toml")), ids=lambda path: path.stem)
def test_each_arm_of_the_study_loads_and_names_its_task(recipe):
    assert recipe.stem.startswith(make_config(read_settings(recipe)).task)


def test_a_model_without_a_run_is_not_asked_in_the_default_jobs_form(tiny_model):
    def turns(**given):
        return len(binac_fast.solve("Why?", model=tiny_model(), quiet=True, max_new_tokens=1, **given)[0]["messages"])

    assert turns() == turns(task="numbers") < turns(task="sql")


def test_flags_outrank_a_config_file_and_a_misspelt_key_is_named(tiny_model, tmp_path):
    file = tmp_path / "settings.toml"
    file.write_bytes(b"\xef\xbb\xbfsteps = 7\r\ngroup-size = 3\r\n")
    run = binac_fast.train(file, **small(tiny_model(), tmp_path / "run", steps=1))
    stored = json.loads((run.path / "config.json").read_text())
    assert (stored["steps"], stored["group_size"]) == (1, 3)
    file.write_text("setps = 7")
    with pytest.raises(UserError, match="unknown setting 'setps'; did you mean 'steps'"):
        binac_fast.train(file)
