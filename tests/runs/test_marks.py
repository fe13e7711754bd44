"""One line declares a setting: its marks decide how it is stored, trusted, exported and given as an object."""

import json
import pickle

import pandas
import pytest

import binac_fast
from binac_fast import Config, Problem, TaskDefinition, UserError, setting
from binac_fast.cli import main
from binac_fast.config import marks_of
from binac_fast.config.code import find_code
from binac_fast.methods import config_class
from binac_fast.runs.settings import given_settings, make_config
from binac_fast.runs.stored import open_trained, storable
from tests.commands import small, varied

METHOD = """
from binac_fast import setting
from binac_fast.methods.grpo.method import Grpo

class Mine(Grpo):
    class Config(Grpo.Config):
        linter: str | None = setting(None, "FILE.py:FUNC", code=True, public=True)
        helper_url: str | None = setting(None, "a server", url=True, change="on resume")
        password: str = setting("", "for that server", stored="never")
"""
URL = "http://helper.example/v1"  # nothing connects to it


def lint(prompt, reply):
    return ""


@pytest.fixture
def method(tmp_path):
    (tmp_path / "mine.py").write_text(METHOD)
    return f"{tmp_path / 'mine.py'}:Mine"


def train(tiny_model, method, **more):
    return binac_fast.train(**small(tiny_model(), "run", method=method, steps=0, eval_size=0, **more)).path


def test_code_and_servers_need_trust_and_stay_out_of_an_export(tiny_model, method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lint.py").write_text("def lint(prompt, reply): return ''")
    run = train(tiny_model, method, linter="lint.py:lint", helper_url=URL, password="hunter2")
    stored = json.loads((run / "config.json").read_text())
    assert (stored["linter"], stored["helper_url"]) == (
        f"{tmp_path / 'lint.py'}:lint",
        URL,
    ) and "password" not in stored

    assert main(["export", "run", "--output", "public", "--no-merge"]) == 0
    exported = json.loads((tmp_path / "public/run/config.json").read_text())
    assert (exported["linter"], exported["helper_url"]) == ("lint.py:lint", "(not shown)")
    assert "give it as `linter=`" in (tmp_path / "public/README.md").read_text()

    again = {"out": run, "resume": True, "quiet": True}
    binac_fast.train(**again, helper_url=URL + "/", linter=f"{(tmp_path / 'lint.py').rename('moved.py')}:lint")
    with pytest.raises(UserError, match="cannot resume this run with --linter"):
        binac_fast.train(**again, linter="mine.py:Mine")

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(UserError, match=rf"run the code in \S*moved.py and send your prompts and your key to {URL}"):
        open_trained(run, {"method": method, "reward": varied})


def test_a_setting_of_code_takes_an_object_which_a_stored_run_asks_for_again(tiny_model, method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train(tiny_model, method, linter=lint)
    config, _ = open_trained(run, {"linter": lint})
    assert find_code(config.linter, "linter", config.objects) is lint
    config, _ = open_trained(run, {})
    with pytest.raises(UserError, match="give linter=lint again"):
        find_code(config.linter, "linter", config.objects)


def test_objects_are_not_stored_printed_pickled_or_compared():
    def config(secret):
        data = pandas.DataFrame([{"prompt": secret}] * 2)
        return make_config(given_settings(None, {"data": data, "reward": lambda completions: 0, "device": "cpu"}))

    first = config("a secret")
    assert len(first.objects) == len(first.model_copy().objects) == 2 and first == config("another")
    assert len(pickle.loads(pickle.dumps(first)).objects) == 0
    assert "secret" not in f"{first!r} {first.objects} {dict(first)} {storable(first)} {pickle.dumps(first)}"


def test_objects_of_one_name_are_kept_apart():
    class Same(TaskDefinition):
        def problems(self):
            return [Problem("Why?")]

        def reward(self, completions, **_):
            return []

    def reward(completions):
        return []

    reward.__name__ = "Same"
    config = make_config({"task": Same, "reward": reward, "device": "cpu"})
    assert find_code(config.task, "task", config.objects) is Same
    assert find_code(config.reward[0], "reward", config.objects) is reward


def test_a_setting_that_is_declared_again_keeps_its_marks():
    class Mine(config_class("binac")):
        judge_url: str | None = URL
        unsafe_code: bool = setting(False, "in other words")
        lr: float = setting(0.1, "a secret", public=False)

    marks = marks_of(Mine)
    assert marks["judge_url"].url and not marks["judge_url"].public and marks["unsafe_code"].stored == "never"
    assert marks["adapter_scope"].change == "never" and not marks["lr"].public and marks_of(Config)["lr"].public


@pytest.mark.parametrize("marks", [{"pubic": True}, {"change": "always"}])
def test_a_misspelt_mark_is_refused(marks):
    with pytest.raises(ValueError, match=next(iter(marks))):
        setting(0, "a number", **marks)
