"""What reaches TensorBoard and Weights & Biases, read back from the real libraries' files."""

import json
import shutil
import sys

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import binac_fast
from binac_fast import UserError
from binac_fast.runs import trackers
from tests.commands import small

BLOCK, HEADER = 32768, 7  # of a .wandb file, which is a LevelDB log


@pytest.fixture(scope="module")
def resumed(tiny_model, tmp_path_factory):
    """A run that logged step 2, lost that checkpoint, and was resumed from step 1 to step 3."""
    home, run = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("WANDB__SERVICE_WAIT", "WANDB_INIT_TIMEOUT"):  # its defaults are too short for a busy machine
            patch.setenv(name, "600")
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(home))
        patch.setattr(sys, "argv", ["train.py", "--private-flag"])
        import wandb

        settings = small(tiny_model(), run, save_every=1, eval_every=2, revision_template="private words {feedback}")
        binac_fast.train(**settings, report_to=["tensorboard", "wandb"])
        wandb.teardown()
        (run / "wandb").rename(home / "first")  # its folders are named by the second
        shutil.rmtree(run / "checkpoints" / "step-000002")
        result = binac_fast.train(out=str(run), resume=True, steps=3, device="cpu")
        wandb.teardown()
    return result, [next(folder.glob("offline-run-*")) for folder in (home / "first", run / "wandb")]


def curves(run):
    expected = {}
    for prefix, lines in (("train", run.metrics), ("eval", run.evaluations)):
        for line in lines:
            for name, value in line.items():
                if name != "step" and value is not None and not name.endswith("_interval"):
                    expected.setdefault(f"{prefix}/{name}", []).append((line["step"], pytest.approx(value, rel=1e-6)))
    return expected


def events(run):
    """Every event of every file, with none of TensorBoard's own dropping of repeated steps."""
    found = {}
    for file in sorted((run / "tensorboard").iterdir()):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, record = next(folder.glob("*.wandb")).read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        record += data[position + HEADER : position + HEADER + size]
        position += HEADER + size
        if -position % BLOCK < HEADER:
            position += -position % BLOCK
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(record)
            record = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_tensorboard_equals_the_logs_after_a_resume(resumed):
    run, _ = resumed
    assert [step for step, _ in events(run.path)["train/reward"]] == [1, 2, 3]
    assert events(run.path) == curves(run)


def test_wandb_continues_one_run_and_gets_each_step_once(resumed):
    run, folders = resumed
    sent = [record for folder in folders for record in records(folder)]
    assert len({record.run.run_id for record in sent if record.HasField("run")}) == 1
    rows = [as_dict(record.history.item) for record in sent if record.HasField("history")]
    assert [row["_step"] for row in rows] == sorted({row["_step"] for row in rows})
    for name, curve in curves(run).items():
        if "time" not in name and name != "peak_memory":
            assert [(row["step"], row[name]) for row in rows if name in row] == curve
    assert [row["step"] for row in rows if "eval/accuracy" in row] == [0, 2, 3]


def test_wandb_gets_no_text_path_or_command_line(resumed, tiny_model):
    run, folders = resumed
    for folder in folders:
        sent = list(records(folder))
        settings = as_dict(next(record.run for record in sent if record.HasField("run")).config.update)
        assert (settings["lora_rank"], settings["critic"], settings["model"]) == (4, "learned", tiny_model().name)
        assert [path.name for path in (folder / "files").iterdir()] == []
        everything = b"".join(record.SerializeToString() for record in sent).decode(errors="replace")
        for private in ("private", "What is", "Feedback", "commands.py", str(tiny_model()), str(run.path)):
            assert private not in everything


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_package_is_named_before_the_model_is_read(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with pytest.raises(UserError, match=rf"^--report-to {name} needs {name}: pip install .binac-fast\[{name}]"):
        binac_fast.train(**small(tmp_path, tmp_path / "run"), report_to=[name])
    assert list(tmp_path.iterdir()) == []


def test_a_failing_tracker_is_dropped_and_a_resume_catches_it_up(tiny_model, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(trackers, "_scalars", lambda *_: 1 / 0)
        run = binac_fast.train(**small(tiny_model(), tmp_path, eval_size=0), report_to=["tensorboard"])
    assert capsys.readouterr().out.count("Logging to tensorboard failed") == 1
    assert (len(run.metrics), events(tmp_path)) == (2, {})
    binac_fast.train(out=str(tmp_path), resume=True, device="cpu")
    assert events(tmp_path) == curves(run)
