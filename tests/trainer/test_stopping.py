"""However a run is stopped, its last finished step is saved, and it continues to the same bits."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import binac_fast
from binac_fast import UserError
from binac_fast.engine.scheduler import Scheduler
from binac_fast.runs.folder import read_log
from binac_fast.runs.state import checkpoints
from binac_fast.trainer import signals, step
from tests.commands import quick, varied
from tests.runs.test_resume import exit_code, outcome

HOOKS = []  # what the reward does in the third step


def troubled(completions, trainer_state):
    if trainer_state.global_step == 2 and HOOKS:
        HOOKS.pop()()
    return varied(completions)


@pytest.fixture(scope="module")
def job(tiny_model, tmp_path_factory):
    """Settings for a folder, and their outcome undisturbed."""

    def settings(out, **changes):
        return quick(tiny_model(), out, steps=4, problems=1, eval_size=1, **changes) | {
            "reward": [f"{reward}:troubled"]
        }

    reward = tmp_path_factory.mktemp("reward") / "reward.py"
    reward.write_text(f"from {__name__} import troubled\n")
    return settings, outcome(binac_fast.train(**settings(tmp_path_factory.mktemp("whole"))).path)


def sleep():
    time.sleep(3600)


def wait_for_a_pool():
    with ThreadPoolExecutor() as pool:
        pool.submit(sleep).result()


def block_in_c():
    """As in a collective: no signal ends the call, so no handler runs."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def hang(how, numbers):
    def hook():
        for number in numbers[:-1]:
            signal.raise_signal(number)
        threading.Timer(0.05, os.kill, (os.getpid(), numbers[-1])).start()
        how()

    signals.GRACE_SECONDS, signals.INTERRUPTS = 0.1, 1 if how is block_in_c else 60
    HOOKS.append(hook)


@pytest.mark.parametrize(
    ("how", "numbers"),
    [
        (sleep, [signal.SIGTERM]),
        (sleep, [signal.SIGINT, signal.SIGINT]),
        (wait_for_a_pool, [signal.SIGTERM]),
        (block_in_c, [signal.SIGTERM]),
    ],
)
def test_a_hung_reward_does_not_delay_a_stop(job, tmp_path, how, numbers):
    settings, expected = job
    assert exit_code(settings(tmp_path), partial(hang, how, numbers)) == 128 + numbers[0]
    assert max(checkpoints(tmp_path)) == len(read_log(tmp_path, "metrics")) == 2
    assert outcome(binac_fast.train(**settings(tmp_path), resume=True).path) == expected


def hang_while_rows_decode(numbers):
    """The signals come once a second thread has decoded beside the reward."""
    advance, decoded = Scheduler.advance, threading.Event()

    def noting(self, *rest):
        if threading.current_thread() is not threading.main_thread():
            decoded.set()
        return advance(self, *rest)

    hang(sleep, numbers)
    signalled = HOOKS.pop()
    Scheduler.advance = noting
    HOOKS.append(lambda: signalled() if decoded.wait(60) else os._exit(1))


@pytest.mark.parametrize("numbers", [[signal.SIGTERM], [signal.SIGINT, signal.SIGINT]])
def test_nor_does_it_while_the_next_step_is_sampled(job, tmp_path, numbers):
    def settings(out):  # with one row, and replies that outlast a graders' turn, others still wait at the first grade
        sizes = {"problems": 4, "max_new_tokens": 32}
        return job[0](out, max_staleness=1, method="grpo", group_size=2, decode_rows=1) | sizes

    assert exit_code(settings(tmp_path / "run"), partial(hang_while_rows_decode, numbers)) == 128 + numbers[0]
    assert max(checkpoints(tmp_path / "run")) == len(read_log(tmp_path / "run", "metrics")) == 2
    resumed = binac_fast.train(**settings(tmp_path / "run"), resume=True)
    assert outcome(resumed.path) == outcome(binac_fast.train(**settings(tmp_path / "whole")).path)


def kill_between_two_updates(out, number):
    """As torchrun does: it passes a signal on, and kills what has not ended some time later."""
    apply_update = step.apply_update

    def signalled(update, assembly, optimizer, sampled_by, progress):
        if progress.step == 2 and update.adapter == "critic":
            os.kill(os.getpid(), number)
            while not (out / "checkpoints/step-000002").exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        return apply_update(update, assembly, optimizer, sampled_by, progress)

    step.apply_update, signals.GRACE_SECONDS = signalled, 600


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_last_finished_step_is_saved_while_the_next_changes_the_weights(job, tmp_path, number):
    settings, expected = job
    assert exit_code(settings(tmp_path), partial(kill_between_two_updates, tmp_path, number)) == -signal.SIGKILL
    assert outcome(binac_fast.train(**settings(tmp_path), resume=True).path) == expected


def terminate_a_fork():
    context = multiprocessing.get_context("fork")
    started = context.Event()
    child = context.Process(target=lambda: (started.set(), sleep()))
    child.start()
    started.wait()
    child.terminate()
    child.join()


def add_hook(hook):
    HOOKS.append(hook)


def test_a_reward_may_terminate_its_own_process(job, tmp_path):
    settings, expected = job
    assert exit_code(settings(tmp_path), partial(add_hook, terminate_a_fork)) == 0
    assert outcome(tmp_path) == expected


@pytest.mark.parametrize("failure", [ValueError, SystemExit])
def test_a_reward_that_raises_or_exits_costs_no_finished_step(job, tmp_path, failure):
    def fail():
        raise failure(0)

    settings, expected = job
    HOOKS.append(fail)
    with pytest.raises(UserError, match=f"troubled.*{failure.__name__}"):
        binac_fast.train(**settings(tmp_path))
    assert max(checkpoints(tmp_path)) == 2
    with pytest.raises(UserError, match="is not empty"):
        binac_fast.train(**settings(tmp_path))
    assert outcome(binac_fast.train(**settings(tmp_path), resume=True).path) == expected


@pytest.mark.parametrize("eval_size", [0, 1])
def test_a_run_that_failed_before_its_first_step_is_started_again(job, tmp_path, eval_size):
    settings, expected = job
    (tmp_path / "broken.py").write_text("def score(completions):\n    return 1 / 0\n")
    with pytest.raises(UserError, match="ZeroDivisionError"):
        binac_fast.train(
            **settings(tmp_path / "run") | {"reward": f"{tmp_path}/broken.py:score", "eval_size": eval_size, "seed": 1}
        )
    (notes := tmp_path / "run/notes.txt").touch()
    with pytest.raises(UserError, match="is not empty"):
        binac_fast.train(**settings(tmp_path / "run"))
    notes.unlink()
    assert outcome(binac_fast.train(**settings(tmp_path / "run")).path) == expected


def test_a_finished_run_of_no_steps_is_a_result(job, tmp_path):
    settings = job[0](tmp_path) | {"steps": 0}
    binac_fast.train(**settings)
    with pytest.raises(UserError, match="is not empty"):
        binac_fast.train(**settings)


@pytest.fixture(scope="module")
def halfway(job, tmp_path_factory):
    return binac_fast.train(**job[0](tmp_path_factory.mktemp("half"), save_every=1) | {"steps": 2}).path


def cut(path, by=9):
    os.truncate(path, path.stat().st_size - by)


@pytest.mark.parametrize(
    "file", ["state.json", "optimizer.safetensors", "adapters/critic/adapter_model.safetensors", "adapters/actor"]
)
def test_a_damaged_checkpoint_names_the_one_before(job, halfway, tmp_path, file):
    run = shutil.copytree(halfway, tmp_path / "run")
    older, last = (run / f"checkpoints/step-00000{n}" for n in (1, 2))
    (cut if (last / file).is_file() else shutil.rmtree)(last / file)
    with pytest.raises(UserError, match=f"remove {last}, and --resume continues from {older}"):
        binac_fast.train(**job[0](run), resume=True)
    if file != "optimizer.safetensors":
        with pytest.raises(UserError, match=f"the last whole checkpoint is {older}"):
            binac_fast.evaluate(last)
    shutil.rmtree(last)
    assert outcome(binac_fast.train(**job[0](run), resume=True).path) == job[1]


def test_logs_that_were_cut_go_on_from_their_last_whole_line(job, halfway, tmp_path, capsys):
    run = shutil.copytree(halfway, tmp_path / "run")
    for log in ("metrics", "eval", "samples"):
        cut(run / f"{log}.jsonl")
    resumed = binac_fast.train(**job[0](run), resume=True)
    assert [[line["step"] for line in log] for log in (resumed.metrics, resumed.evaluations)] == [[1, 3, 4], [0, 4]]
    assert "metrics.jsonl was cut short" in capsys.readouterr().out
    assert read_log(run, "samples") and binac_fast.report(run).exists()
    shutil.rmtree(run / "checkpoints/step-000004")
    assert [line["step"] for line in binac_fast.train(**job[0](run), resume=True).metrics] == [1, 3, 4]
