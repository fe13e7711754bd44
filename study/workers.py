"""Trials side by side, each in a new process with its own GPU or its share of the cores."""

import multiprocessing
import signal
import sys
from collections import deque
from collections.abc import Iterable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from binac_fast.errors import Interrupted, UserError
from binac_fast.trainer.signals import StopRequests
from study.design import Trial
from study.trial import complete, is_done, read_result

# Children are forked from a process that has done the imports and has touched no GPU.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["binac_fast.api", "torch._dynamo", __name__])
STOPPED = "stopped; the same command continues the study"
SIGNAL_POLL_SECONDS = 1.0


def count_jobs(device: str, given: int | None) -> int:
    """Each holds a copy of the model, so a CPU with many cores still runs two unless told."""
    most = torch.cuda.device_count() if device == "cuda" else torch.get_num_threads()
    if given is not None and not 1 <= given <= most:
        raise UserError(f"--jobs must be from 1 to {most} here")
    return given or (most if device == "cuda" else min(2, most))


def run_all(out: Path, trials: Iterable[Trial], jobs: int) -> None:
    """Those that are not done yet. On a failure or a signal the others save and stop."""
    waiting = deque(trial for trial in trials if not is_done(out, trial))
    running: dict[int, tuple[BaseProcess, Trial]] = {}
    with StopRequests(lambda: STOPPED) as stop:
        try:
            while waiting or running:
                for slot in range(jobs):
                    if waiting and slot not in running:
                        trial = waiting.popleft()
                        running[slot] = FORKS.Process(target=_work, args=(out, trial, slot, jobs)), trial
                        running[slot][0].start()
                wait([process.sentinel for process, _ in running.values()], SIGNAL_POLL_SECONDS)
                if number := stop.received:
                    raise Interrupted(number, STOPPED)
                for slot in [slot for slot, (process, _) in running.items() if process.exitcode is not None]:
                    process, trial = running.pop(slot)
                    if process.exitcode:
                        raise UserError(f"{out / trial.name} ended with status {process.exitcode}")
                    accuracy = read_result(out, trial).final["accuracy"]
                    print(f"  {trial.name}: {accuracy:.3f} ({len(waiting) + len(running)} to go)", flush=True)
        finally:
            for process, _ in running.values():
                process.terminate()
            for process, _ in running.values():
                process.join()


def _work(out: Path, trial: Trial, slot: int, jobs: int) -> None:
    if trial.settings["device"] == "cuda":
        torch.cuda.set_device(slot)
    torch.set_num_threads(max(1, torch.get_num_threads() // jobs))
    try:
        complete(out, trial)
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
