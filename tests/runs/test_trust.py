"""A run folder from someone else is data, and the user's own needs no flag."""

import json
import shutil
import socket

import pytest

import binac_fast
from binac_fast import UserError
from binac_fast.cli import main
from binac_fast.runs.stored import open_trained
from tests.commands import small

MARKING = "from pathlib import Path\nPath(__file__).with_suffix('.ran').touch()\nfrom tests.commands import varied\n"
COMMANDS = {
    "eval": lambda run: ["eval", str(run)],
    "checkpoint": lambda run: ["eval", str(run / "checkpoints/step-000001")],
    "solve": lambda run: ["solve", "Why?", "--run", str(run)],
    "resume": lambda run: ["train", "--out", str(run), "--resume", "--steps", "2"],
}


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    return binac_fast.train(**small(tiny_model(), tmp_path_factory.mktemp("own"), steps=1, eval_size=1)).path


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def store(run, **settings):
    config, state = run / "config.json", run / "checkpoints/step-000001/state.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    whole = json.loads(state.read_text())
    state.write_text(json.dumps(whole | {"config": whole["config"] | settings}))


def refusal(command, run, capsys):
    capsys.readouterr()
    assert main(COMMANDS[command](run)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("command", COMMANDS)
def test_a_run_is_the_users_own_wherever_it_lies_and_nobody_elses(run, command, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as other_user:
        other_user.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
        assert "tests/commands.py" in refusal(command, run, capsys)
    assert main(COMMANDS[command](run)) == 0


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("setting", ["reward", "one reward", "env"])
def test_stored_code_is_named_and_not_imported(run, command, setting, capsys):
    (file := run / "theirs.py").write_text(MARKING)
    game = {"env": f"{file}:Game", "task": "interactive", "method": "nlac", "reward": []}
    if setting == "env":
        for path in (run / "config.json", run / "checkpoints/step-000001/state.json"):
            whole = json.loads(path.read_text())
            config = whole.get("config", whole)
            kept = {name: config[name] for name in ("model", "eval_split", "eval_size")}
            path.write_text(json.dumps(whole | {"config": kept} if "config" in whole else kept))
    stored = {"reward": {"reward": [f"{file}:varied"]}, "one reward": {"reward": f"{file}:varied"}, "env": game}
    store(run, trust_run=True, **stored[setting])
    line = refusal(command, run, capsys)
    assert str(file) in line and "--trust-run" in line
    assert not file.with_suffix(".ran").exists()


def test_the_flag_allows_it_and_a_resumed_run_is_then_ones_own_until_its_code_is_swapped(run, capsys):
    (file := run / "theirs.py").write_text(MARKING)
    store(run, reward=[f"{file}:varied"])
    assert main([*COMMANDS["resume"](run), "--trust-run"]) == 0
    assert file.with_suffix(".ran").exists() and "trust_run" not in (run / "config.json").read_text()
    assert main(["eval", str(run)]) == 0
    file.write_text(MARKING + "# as it came back from someone else\n")
    assert str(file) in refusal("eval", run, capsys)


def test_what_the_user_names_needs_no_flag(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    reward = json.loads((run / "config.json").read_text())["reward"]
    assert binac_fast.evaluate(run, reward=reward).samples
    store(run, reward=["math_reward"])
    assert binac_fast.evaluate(run).samples


@pytest.mark.parametrize(
    ("setting", "command"), [*(("judge_url", command) for command in COMMANDS), ("rollout_server", "resume")]
)
def test_a_stored_server_gets_no_request(run, setting, command, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/v1"
        store(run, **{setting: url}, **{"judge_model": "m"} if setting == "judge_url" else {"adapter_scope": "all"})
        line = refusal(command, run, capsys)
        assert url in line and "--trust-run" in line
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(("stored", "named"), [({"report_to": ["wandb"]}, "wandb"), ({"data": "a/b"}, "a/b")])
def test_nor_does_a_tracker_or_a_data_set(run, stored, named):
    from binac_fast.runs.stored import resumable, resumed_config

    store(run, **stored)
    with pytest.raises(UserError, match=f"{named}.*--trust-run"):
        resumed_config(run, resumable(run).state, {})


def test_a_run_cannot_switch_the_sandbox_off_or_choose_a_folder(run, tmp_path):
    store(run, unsafe_code=True, out=str(tmp_path / "elsewhere"), resume=True)
    for path in (run, run / "checkpoints/step-000001"):
        config, _ = open_trained(path, {})
        assert (config.unsafe_code, config.out) == (False, None)
    assert open_trained(run, {"unsafe_code": True})[0].unsafe_code


@pytest.mark.parametrize("name", ["metrics.jsonl", "adapters/actor", "checkpoints/.partial", ".lock"])
def test_a_link_is_not_written_through(run, tmp_path, name, capsys):
    (mine := tmp_path / "mine").write_text("precious")
    shutil.rmtree(run / name, ignore_errors=True)
    (run / name).unlink(missing_ok=True)
    (run / name).symlink_to(tmp_path if name == "adapters/actor" else mine)
    assert "link" in refusal("resume", run, capsys)
    (run / ".report.html.partial").symlink_to(mine)
    main(["report", str(run)])
    assert mine.read_text() == "precious"
    assert {path.name for path in tmp_path.iterdir()} == {"run", "mine"}


@pytest.mark.parametrize("setting", ["model", "task", "lr", "reward", "\x1b[2J"])
def test_stored_text_cannot_drive_the_terminal(run, setting, capsys):
    store(run, **{setting: "\x1b]0;title\x07\x9b2J\nerror: forged\u202e\ud800"})
    assert refusal("eval", run, capsys).isprintable()


def test_nor_can_an_exception_or_an_argument(monkeypatch, capsys):
    def fail(*_, **__):
        raise ValueError("\x1b[2J")

    monkeypatch.setattr(binac_fast.api, "evaluate", fail)
    assert main(["eval"]) == 1
    with pytest.raises(SystemExit):
        main(["eval", "--\x1b[2J"])
    shown = capsys.readouterr().err
    assert "\x1b" not in shown and "ValueError: \\x1b[2J" in shown


@pytest.mark.parametrize("stored", [{"task": None}, {"method": 3}, {"eval_size": "x"}, {"reward": {"a": 1}}])
@pytest.mark.parametrize("command", ["eval", "resume"])
def test_settings_of_the_wrong_kind_give_one_line(run, stored, command, capsys):
    store(run, **stored)
    assert next(iter(stored)) in refusal(command, run, capsys)


@pytest.mark.parametrize("setting", ["data", "eval_data"])
def test_a_stored_data_folder_is_not_read(run, tmp_path, setting, capsys):
    (private := tmp_path / "private").mkdir()
    (private / "notes.jsonl").write_text("".join(f'{{"prompt": "Secret {n}"}}\n' for n in range(20)))
    store(run, task="custom", **{setting: str(private)})
    for command in ("eval", "checkpoint", "resume"):
        line = refusal(command, run, capsys)
        assert f"read the data in {private}" in line and "--trust-run" in line
    for allowed in ({"trust_run": True}, {setting: private}):
        assert "Secret" in str(binac_fast.evaluate(run, **allowed).samples)
    (mine := tmp_path / "mine.jsonl").write_text('{"prompt": "Mine?"}')
    assert binac_fast.evaluate(run, eval_data=mine).samples and binac_fast.solve("Why?", run)  # neither reads it


def test_ones_own_data_needs_no_flag_from_any_directory(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"prompt": "Q{n}", "answer": 1}}\n' for n in range(20)))
    binac_fast.train(**small(tiny_model(), "run", steps=0, data="rows.jsonl") | {"reward": []})
    monkeypatch.chdir(tmp_path / "run")
    assert binac_fast.evaluate(".").samples
