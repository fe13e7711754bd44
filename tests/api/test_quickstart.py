"""The code of docs/quickstart.md and README.md runs as it is printed, but on a tiny model and for fewer steps."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from safetensors.torch import load_file

import binac_fast
from binac_fast.cli import main
from binac_fast.inference.server import Server
from binac_fast.runs.folder import read_log
from tests.commands import ROOT
from tests.test_docs import arguments, blocks, commands

PAGE = ROOT / "docs/quickstart.md"


def python_blocks(page):
    return [block.content for block in blocks(page) if block.info == "python"]


def swapped(code, old, new):
    assert code.count(old) == 1
    return code.replace(old, new)


@pytest.fixture
def script(tiny_model, tmp_path, monkeypatch):
    """The names that the page's first block defines."""
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(python_blocks(PAGE)[0], names)
    return names | {"model": str(tiny_model())}


def test_the_script_is_ported_switched_to_binac_and_served(script, monkeypatch):
    _, theirs, port, switch, ask = python_blocks(PAGE)
    assert len(port.splitlines()) <= len(theirs.splitlines())
    for method, code in ("grpo", swapped(port, "steps=10", 'steps=2, dtype="float32"')), ("binac", switch):
        exec(code, script)
        run = script["run"]
        config = json.loads((run.path / "config.json").read_text())
        assert (config["method"], config["top_p"], len(run.metrics)) == (method, 0.95, 2)
        assert run.metrics[0]["rewards/brief/mean"] < 0
        assert run.metrics[0]["sampling/sampling_logp_difference/mean"] < 1e-4  # the ratio is 1, despite top_p
        assert run.evaluations[-1]["accuracy"] == run.evaluations[-1]["rewards/correct/mean"]
        weights = load_file(run.path / "adapters/actor/adapter_model.safetensors")
        assert {name.split(".")[-3] for name, t in weights.items() if "lora_B" in name and t.any()} == {
            "q_proj",
            "v_proj",
        }

    def call(server):
        try:
            exec(swapped(ask, "http://127.0.0.1:8000/v1", server.url), script)
        finally:
            server.stop()

    def with_a_caller(server, serve=Server.run):
        with ThreadPoolExecutor(1) as caller:
            called = caller.submit(call, server)
            serve(server)
            called.result()

    monkeypatch.setattr(Server, "run", with_a_caller)
    monkeypatch.delenv("BINAC_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (command,) = commands(PAGE)
    assert main(arguments(swapped(command, "--port 8000", "--port 0"))) == 0
    with binac_fast.load(run) as solver:
        (turns,) = solver.solve(["What is 17 + 25?"])
    message = script["message"]
    assert [message.attempt, message.feedback, message.content] == [turn["reply"] for turn in turns]
    assert turns[0]["messages"][0] == read_log(run.path, "samples")[0]["messages"][0] == script["system"]


def test_the_script_is_one_that_trl_runs(script):
    pytest.importorskip("trl")
    exec(
        swapped(
            swapped(python_blocks(PAGE)[1], "max_steps=10", "max_steps=1"), "GRPOTrainer(", "result = GRPOTrainer("
        ),
        script,
    )
    assert script["result"].global_step == 1


def test_the_readmes_example(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(binac_fast, "train", partial(binac_fast.train, model=tiny_model(), max_new_tokens=5))
    names = {}
    for code in python_blocks(ROOT / "README.md"):
        exec(code, names)
    assert len(names["run"].metrics) == 4
    assert [names[role]["role"] for role in ("attempt", "feedback", "revision")] == ["attempt", "feedback", "revision"]
