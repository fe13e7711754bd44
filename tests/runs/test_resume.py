"""A run that is stopped in any way continues to the same bits as one that never stopped."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
from functools import cache, partial
from itertools import count
from pathlib import Path

import psutil
import pytest

import binac_fast
from binac_fast import UserError
from binac_fast.cli import main
from binac_fast.runs.checkpoint import Checkpoint
from binac_fast.runs.folder import RunFolder, read_log
from binac_fast.runs.state import checkpoints
from binac_fast.trainer import loop
from tests.commands import as_flags, small

STEPS = 40
WORK = ("decode_passes", "live_rows", "tokens/context_computed", "tokens/update_computed")
# Children are forked from a process that has done the imports, which take far longer than these runs.
FORKS = multiprocessing.get_context("forkserver")


def untimed(lines, without=()):
    return [
        {k: value for k, value in line.items() if "time" not in k and k not in ("peak_memory", *without)}
        for line in lines
    ]


def outcome(run):
    """Under staleness a step also works on later ones, so what a step counts of that work depends on the last start."""
    stale = any(line["staleness"] for line in read_log(run, "metrics"))
    last = list(checkpoints(run).values())[-1]
    files = [*run.glob("adapters/*/*.safetensors"), *last.glob("**/*.safetensors")]
    return {
        "tensors": {path.relative_to(run): path.read_bytes() for path in files},
        "metrics": untimed(read_log(run, "metrics"), WORK if stale else ()),
        "samples": [line for line in read_log(run, "samples") if line["split"] == "train"],
        "last evaluation": untimed(read_log(run, "eval"))[-1],
    }


def command(flags, trouble):
    if trouble:
        trouble()
    sys.exit(main(["train", *flags]))


def exit_code(settings, trouble=None):
    """Of `binac train` in a child. The child arranges its own trouble, so a busy machine cannot make that late."""
    process = FORKS.Process(target=command, args=(as_flags(settings), trouble))
    process.start()
    try:
        process.join(600)
        assert process.exitcode is not None, "the run hangs"
        return process.exitcode
    finally:
        process.kill()
        process.join()


def kill_after(operations):
    """What a SIGKILL leaves behind depends on the file operations before it, so they are the clock."""
    done = count(1)

    def counted(function):
        def call(*arguments, **keywords):
            try:
                return function(*arguments, **keywords)
            finally:
                if next(done) == operations:
                    os.kill(os.getpid(), signal.SIGKILL)

        return call

    Path.open = counted(Path.open)
    for name in ("mkdir", "fsync", "rename", "replace", "truncate", "unlink", "rmdir"):
        setattr(os, name, counted(getattr(os, name)))


def signal_in_the_third_step(number):
    run_step = loop.run_step

    def signalled(assembly, optimizers, ahead, progress, *rest):
        if progress.step == 2:
            os.kill(os.getpid(), number)
        return run_step(assembly, optimizers, ahead, progress, *rest)

    loop.run_step = signalled


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.fixture(scope="module")
def long_run(tiny_model, tmp_path_factory):
    """By staleness: settings for a folder, and the outcome of those settings undisturbed."""

    @cache
    def make(staleness=0):
        def settings(out):
            saving = {"save_every": 1, "keep_checkpoints": 2, "max_staleness": staleness}
            return small(tiny_model(), out, steps=STEPS, problems=1, lr_schedule="cosine", **saving)

        out = tmp_path_factory.mktemp("undisturbed")
        assert exit_code(settings(out)) == 0
        return settings, outcome(out)

    return make


@pytest.mark.parametrize("method", ["binac", "grpo"])
def test_four_steps_equal_two_and_two(tiny_model, tmp_path, method):
    binac_fast.train(**small(tiny_model(), tmp_path / "whole", method=method, steps=4, warmup_steps=3))
    binac_fast.train(**small(tiny_model(), tmp_path / "halves", method=method, steps=2, warmup_steps=3))
    run = binac_fast.train(out=tmp_path / "halves", resume=True, steps=4, device="cpu")
    assert outcome(tmp_path / "halves") == outcome(tmp_path / "whole")
    assert [line["step"] for line in run.evaluations] == [0, 2, 4]
    assert binac_fast.train(out=run.path, resume=True, device="cpu") == run  # with nothing left, nothing is added


@pytest.mark.parametrize("staleness", [0, 2])
def test_twenty_kills_at_random_moments(long_run, tmp_path, staleness):
    settings, expected = long_run(staleness)
    saving, during_a_save = tmp_path / "checkpoints/.partial", 0
    for kill, operations in enumerate([20, *random.Random(0).sample(range(1, 500), 19)]):
        assert exit_code(settings(tmp_path) | {"resume": True}, partial(kill_after, operations)) == -signal.SIGKILL
        if not kill:  # the first one falls before any checkpoint
            assert (tmp_path / ".lock").exists() and not checkpoints(tmp_path)
        during_a_save += saving.exists()
        for path in checkpoints(tmp_path).values():
            assert len(list(Checkpoint(path).path.glob("**/*.safetensors"))) == 3
    assert during_a_save >= 3 and max(checkpoints(tmp_path)) >= 10
    assert exit_code(settings(tmp_path) | {"resume": True}) == 0
    assert outcome(tmp_path) == expected
    assert [line["step"] for line in read_log(tmp_path, "eval")] == [0, STEPS]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits(long_run, tmp_path, number):
    settings, expected = long_run()
    trouble = partial(signal_in_the_third_step, number)
    assert exit_code(settings(tmp_path) | {"save_every": 1000}, trouble) == 128 + number
    assert max(checkpoints(tmp_path)) == len(read_log(tmp_path, "metrics")) == 3
    assert exit_code(settings(tmp_path) | {"resume": True, "save_every": 1000}) == 0
    assert outcome(tmp_path) == expected


def test_writes_that_fail_for_lack_of_space_lose_nothing(long_run, tmp_path):
    settings, expected = long_run()
    for limit in (30_000, 160_000):  # too small for the optimiser's state; then for samples.jsonl, in mid-line
        assert exit_code(settings(tmp_path) | {"resume": True}, partial(limit_files, limit)) == 1
    assert (tmp_path / "samples.jsonl").stat().st_size == 160_000
    assert exit_code(settings(tmp_path) | {"resume": True}) == 0
    assert outcome(tmp_path) == expected


@pytest.mark.parametrize("split", ["validation", "test"])
def test_the_last_checkpoints_are_kept_and_a_best_one_on_validation_only(tiny_model, tmp_path, capsys, split):
    often = {"save_every": 1, "eval_every": 1, "keep_checkpoints": 2}
    run = binac_fast.train(**small(tiny_model(), tmp_path, "right_once_trained", steps=6, eval_split=split, **often))
    best = max(run.evaluations, key=lambda line: line["accuracy"])["step"]
    assert best < 5
    chosen = best if split == "validation" else None
    assert set(checkpoints(tmp_path)) == {chosen, 5, 6} - {None}
    assert Checkpoint(checkpoints(tmp_path)[6]).state.progress.best_step == chosen
    assert (f"Step {best} did best on validation" in capsys.readouterr().out) == (split == "validation")
    assert {path.suffix for path in tmp_path.glob("checkpoints/**/*.*")} == {".json", ".safetensors", ".jinja"}


@pytest.fixture
def finished(tiny_model, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"Question {n}?"}) + "\n" for n in range(30)))
    settings = small(tiny_model(), tmp_path / "run", data=tmp_path / "rows.jsonl")
    return settings, binac_fast.train(**settings).path


def test_a_folder_is_never_overwritten_or_shared(finished):
    settings, path = finished
    before = outcome(path)
    with pytest.raises(UserError, match="is not empty"):
        binac_fast.train(**settings)
    holder = RunFolder(path)
    with pytest.raises(UserError, match="another process is running"):
        binac_fast.train(**settings, resume=True)
    holder.close()
    assert outcome(path) == before
    shutil.rmtree(path / "checkpoints")
    with pytest.raises(UserError, match="holds no checkpoint"):
        binac_fast.train(**settings, resume=True)
    assert len(read_log(path, "metrics")) == 2


def test_resuming_something_else_is_refused_by_name(finished, tiny_model):
    settings, path = finished
    changes = {"model": tiny_model("qwen2"), "method": "grpo", "seed": 1, "adapter_scope": "all", "steps": 1}
    for name, value in changes.items():
        with pytest.raises(UserError, match=f"cannot resume .*with --{name.replace('_', '-')} "):
            binac_fast.train(**settings | {name: value}, resume=True)
    other = path.parent / "other.jsonl"
    other.write_text('{"prompt": "Another question?"}\n')
    with pytest.raises(UserError, match="problems are not those"):
        binac_fast.train(**settings, eval_data=other, resume=True)
    settings["data"].write_text(settings["data"].read_text().replace("Question", "Riddle"))
    with pytest.raises(UserError, match="problems are not those"):
        binac_fast.train(**settings, resume=True)
    state = path / "checkpoints/step-000002/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format": 2}))
    with pytest.raises(UserError, match="has format 2"):
        binac_fast.train(**settings, resume=True)


def measured(completions, log_metric, **_):
    log_metric("resident", psutil.Process().memory_info().rss)
    return [sum(map(ord, text)) % 2 for text in completions]


def test_memory_stays_flat_over_300_steps(tiny_model, tmp_path):
    settings = small(tiny_model(), tmp_path, steps=300, problems=1, max_new_tokens=2, max_feedback_tokens=2, lr=1e-6)
    assert exit_code(settings | {"reward": [f"{__file__}:measured"], "save_every": 50}) == 0
    resident = [line["resident"] for line in read_log(tmp_path, "metrics")]
    assert len(resident) == 300
    assert max(resident[250:]) - max(resident[50:100]) < 4 << 20
