"""What a run shows in a terminal, and what the logs and the report keep of it."""

import json

import psutil
import pytest
from rich.console import Console

import binac_fast
from binac_fast.runs.folder import read_log
from binac_fast.trainer import display
from binac_fast.trainer.display import bar
from tests.commands import small, varied
from tests.runs.test_report import content

SEEN, BARS = [], []


def watching(completions, **_):
    """Grades, and notes what the bar says meanwhile."""
    console = Console(width=100, color_system=None)
    with console.capture() as capture:
        console.print(BARS[-1]._line())
    SEEN.append(capture.get().strip(" ━╸╺\n").split(" in ")[0])
    return [(reward, "Mind the [b]sign.") for reward in varied(completions)]


@pytest.fixture
def watched(tiny_model, tmp_path, monkeypatch, capsys):
    turns = [{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "It comes to"}]
    rows = [{"prompt": [turns[0] | {"content": f"Sum {number}?"}, turns[1]]} for number in range(40)]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr(display, "Bar", lambda *arguments: BARS.append(bar.Bar(*arguments)) or BARS[-1])
    settings = small(tiny_model(), tmp_path / "run", data=tmp_path / "data.json", reward_feedback="always")
    run = binac_fast.train(**settings | {"reward": [watching], "eval_size": 2})
    return run, capsys.readouterr().out


def test_a_run_in_a_terminal(watched):
    run, out = watched
    phases = [text.split(":")[0] for text in SEEN]
    assert [phase for phase, before in zip(phases, [None, *phases], strict=False) if phase != before] == [
        *("evaluating", "step 1", "step 2", "evaluating")
    ]
    assert {"evaluating: 2 replies", "evaluating: 6 replies", "step 2: 28 replies"} <= set(SEEN)
    for line in run.metrics:
        assert f"step {line['step']}/2  reward {line['reward']:.2f}" in out
    resident = psutil.Process().memory_info().rss / 2**30
    assert resident / 2 < run.metrics[0]["peak_memory"] <= run.metrics[1]["peak_memory"] < 64

    for line in read_log(run.path, "samples"):
        if line["role"] == "attempt":
            assert (line["prefill"], line["diagnostics"]) == ("It comes to", "Mind the [b]sign.")
        if line["role"] == "feedback":
            assert "Mind the [b]sign." in line["messages"][-1]["content"] and "prefill" not in line
    assert "  It comes to" in out and "  Mind the [b]sign." in out
    transcripts = content(run.path / "report.html")["runs"][0]["transcripts"]
    attempt, texts = transcripts["batches"][0]["turns"][0], transcripts["texts"]
    assert texts[attempt["reply"]].startswith("It comes to") and texts[attempt["diagnostics"]] == "Mind the [b]sign."
