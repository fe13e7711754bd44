"""--help, --version and the parser."""

import ast
import re
import shlex
import subprocess
import sys
from importlib.metadata import version

import pytest

from binac_fast.cli import main
from binac_fast.cli.commands import COMMANDS
from binac_fast.cli.parser import parse
from binac_fast.config import Config, flag, marked
from binac_fast.methods import METHODS, method_class
from binac_fast.runs.settings import make_config
from tests.commands import ROOT, as_flags

SETTINGS = {name for method in METHODS for name in method_class(method).Config.model_fields}
OWN_METHOD = """
from pathlib import Path
from binac_fast.config import setting
from binac_fast.methods.grpo.method import Grpo

class Mine(Grpo):
    class Config(Grpo.Config):
        keep: float = setting(0.25, "the share that is kept, 100% at most")
        where: Path = Path("here")
"""


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments)])
        assert stop.value.code == 0
        return capsys.readouterr().out

    return run


def entries(text):
    """What is said of each flag that has an entry of its own."""
    return dict(re.findall(r"^  (--[\w-]+)(.*(?:\n {8,}.*)?)", text, re.MULTILINE))


def test_help_loads_nothing_slow():
    script = f"""
import contextlib, sys
at_start = set(sys.modules)  # an editable install's hook may load some
from binac_fast.cli import main
for arguments in (["--help"], ["--version"], *([name, "--help"] for name in {list(COMMANDS)})):
    with contextlib.suppress(SystemExit):
        main(arguments)
print(sorted({{"torch", "numpy", "transformers", "asyncio", "rich", "subprocess"}} & sys.modules.keys() - at_start))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=ROOT)
    assert (done.stdout.count("usage: "), done.stdout.splitlines()[-1], done.stderr) == (len(COMMANDS) + 1, "[]", "")


def test_the_version(shown):
    assert shown("--version") == shown("train", "--version") == f"binac-fast {version('binac-fast')}\n"


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"method": "nlac", "task": "guess"},
        {"task": "secret"},
        {"method": "fcp", "data": "a.csv"},
        {"method": "golf"},
    ],
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_default_is_the_one_that_training_takes(shown, given, device):
    config, found = make_config(given | {"device": device}), entries(shown("train", *as_flags(given), "--help-all"))
    for name in type(config).model_fields.keys() - {"device", "dtype", *given}:
        value, brackets = getattr(config, name), re.search(r" \[(?!.* \.\.\.\])(.*)\]$", found[flag(name)])
        text = brackets[1].split("; on a CPU ")[-(device == "cpu")] if brackets else "none"
        if value is None or value is False or value in ([], {}):
            assert text == "none", name
            continue
        assert (ast.literal_eval(text) if text[0] in "'\"" else text) == ("on" if value is True else str(value)), name


def test_a_config_file_and_a_device_decide_the_defaults_too(shown, tmp_path):
    (tmp_path / "a.toml").write_text("method = 'grpo'\ntask = 'reverse'")
    found = entries(shown("train", "--help-all", "--config", tmp_path / "a.toml", "--device", "cpu"))
    assert found["--max-new-tokens"].endswith("[12]") and found["--steps"].endswith("[40]")
    assert "--loss-type" in found and "--feedbacks" not in found


def test_training_names_every_setting_in_short_groups(shown):
    text = shown("train", "--help-all")
    assert set(map(flag, SETTINGS)) <= set(re.findall(r"--[\w-]+", text))
    assert marked(Config, group=None) == []
    assert max(len(entries(group)) for group in text.split("\n\n")) <= 24


@pytest.mark.parametrize("method", METHODS)
def test_the_short_help_has_the_common_settings_and_points_to_the_rest(shown, method):
    text = shown("train", "--method", method, "--help")
    short, full = entries(text), entries(shown("train", "--method", method, "--help-all"))
    assert {"--model", "--data", "--reward", "--steps", "--lr", "--out", "--resume", "--dry-run"} <= short.keys()
    assert len(short.keys() & set(map(flag, SETTINGS))) <= 25 and "--help-all" in short
    assert all(text.split() == full[name].split() for name, text in short.items())


@pytest.mark.parametrize("command", ["eval", "solve", "serve"])
def test_other_commands_list_no_training_flag_and_still_take_one(shown, command):
    words = set(re.findall(r"--[\w-]+", shown(command, "--help-all")))
    assert {"--model", "--help-all"} <= entries(shown(command, "--help")).keys() < words
    training = {"--lr", "--steps", "--beta", "--resume", "--out", "--feedbacks", "--loss-type", "--dry-run"}
    assert not words & training and {"--max-new-tokens", "--device", "--eval-rounds", "--max-turns"} <= words
    options = parse([command, "--lr", "0.1", "--no-length-filter", "a"])
    assert (options["lr"], options["length_filter"]) == (0.1, False)


def test_every_example_is_accepted(shown):
    for name, command in COMMANDS.items():
        for line in command.examples:
            assert line in shown(name, "--help")
            options = parse(shlex.split(line)[1:])
            assert options["command"] is command.run
            assert options.keys() - parse([name, *["--output=a"] * (name == "export")]).keys() <= SETTINGS


def test_an_own_method_has_its_flags(shown, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_METHOD)
    method = f"{tmp_path / 'mine.py'}:Mine"
    found = entries(shown("train", "--method", method, "--help"))
    assert found["--keep"].endswith("100% at most [0.25]") and found["--where"].endswith("[here]")
    options = parse(["train", "--keep=0.5", "--method", method, "--where", "there"])
    config = make_config({name: options[name] for name in ("method", "keep", "where")})
    assert (config.keep, config.where.name) == (0.5, "there")


def test_unknown_flags_become_keywords_and_leave_the_run_alone():
    options = parse(["eval", "--keep", "-3", "--no-sort", "--names", "a", "b", "--on"])
    assert [options[name] for name in ("run", "keep", "sort", "names", "on")] == [None, "-3", False, ["a", "b"], True]
    assert parse(["solve", "--", "--help"])["question"] == "--help"


@pytest.mark.parametrize("words", [["--command", "x"], ["--quiet"], ["--gpu_memory", "3"], ["stray"], ["-x"]])
def test_what_can_be_no_setting_is_refused(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(["train", *words])
    assert capsys.readouterr().err.startswith(f"error: unrecognized arguments: {words[0]}")
