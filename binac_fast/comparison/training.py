"""Train the runs that are not finished: one after another in this process, or side by side in new ones."""

import multiprocessing
import pickle
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from binac_fast import api
from binac_fast.comparison.arms import Arm, by_task
from binac_fast.comparison.recipes import Recipe, naming
from binac_fast.comparison.results import Result, is_finished
from binac_fast.errors import Interrupted, UserError, first_line, one_line
from binac_fast.trainer.signals import StopRequests

STOPPED = "stopped; the same command continues the comparison"
SIGNAL_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Job:
    arm: str
    folder: Path
    settings: dict[str, Any]
    device: str

    def train(self, quiet: bool) -> None:
        settings: dict[str, Any] = self.settings | {"out": self.folder, "resume": self.folder.is_dir()}
        with naming(self.folder):
            try:
                api.train(quiet=quiet, **settings)
            except UserError:
                if not is_finished(self.folder):  # a run that learned nothing ends in an error, and is a result
                    raise


def require_jobs(jobs: int, recipes: Sequence[Recipe]) -> None:
    """Refuse a number of runs at a time that this machine, or these settings, do not allow."""
    on_gpu = any(recipe.start.config.device == "cuda" for recipe in recipes)
    most, unit = (torch.cuda.device_count(), "GPU") if on_gpu else (torch.get_num_threads(), "of torch's threads")
    if jobs == 1:
        return
    if not isinstance(jobs, int) or not 1 <= jobs <= most:
        raise UserError(f"--jobs must be from 1 to {max(most, 1)} here: one for each {unit}")
    try:
        pickle.dumps([recipe.settings for recipe in recipes])
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(f"--jobs sends the settings to other processes, which failed: {first_line(error)}") from None


def train_unfinished(recipes: Sequence[Recipe], jobs: int, quiet: bool, say: Callable[[str], None]) -> None:
    """Train seed after seed, so that a slow hour of the machine falls on all arms alike."""
    every = [
        Job(recipe.name, recipe.runs[seed], recipe.settings | {"seed": seed}, recipe.start.config.device)
        for seed in recipes[0].runs
        for recipe in recipes
    ]
    waiting = [job for job in every if not is_finished(job.folder)]
    results: dict[str, list[Result]] = {}

    def accept(job: Job) -> Result:
        """Read a finished run, and refuse it at once if it does not compare with the earlier ones."""
        results.setdefault(job.arm, []).append(result := Result.read(job.folder))
        by_task([Arm(name, runs) for name, runs in results.items()])
        return result

    for job in every:
        if is_finished(job.folder):
            accept(job)
    say(f"{len(waiting)} of {len(every)} runs are left to train.")
    with StopRequests(lambda: STOPPED) as stop:
        try:
            with closing(_in_turn(waiting, quiet, stop) if jobs == 1 else _side_by_side(waiting, jobs, stop)) as ended:
                for done, job in enumerate(ended, 1):
                    result = accept(job)
                    last = result.evaluations[-1]
                    scores = f"{last['attempt_accuracy']:.3f}" + f", revised {last['accuracy']:.3f}" * result.revises
                    say(one_line(f"{job.folder} has accuracy {scores} ({done} of {len(waiting)})."))
        except KeyboardInterrupt:
            raise Interrupted(stop.received or signal.SIGINT, STOPPED) from None


def _in_turn(jobs: Sequence[Job], quiet: bool, stop: StopRequests) -> Generator[Job, None, None]:
    for job in jobs:
        if stop.received:  # a run that is in its last evaluation when the signal comes ends normally
            raise KeyboardInterrupt
        with stop.interruptible():
            job.train(quiet)
        yield job


def _side_by_side(jobs: Sequence[Job], at_once: int, stop: StopRequests) -> Generator[Job, None, None]:
    """Yield each job as it finishes. After a failure or a signal, the runs that are under way save and stop."""
    forks = multiprocessing.get_context("forkserver")  # its server does the imports once, and touches no GPU
    forks.set_forkserver_preload([__name__, "torch._dynamo"])
    threads = max(1, torch.get_num_threads() // at_once)
    waiting = deque(jobs)
    running: dict[int, tuple[BaseProcess, Job]] = {}
    try:
        while waiting or running:
            for place in range(at_once):
                if waiting and place not in running:
                    job = waiting.popleft()
                    started = forks.Process(target=_work, args=(job, place, threads))
                    started.start()
                    running[place] = started, job
            wait([process.sentinel for process, _ in running.values()], SIGNAL_POLL_SECONDS)
            if stop.received:
                raise KeyboardInterrupt
            for place in [place for place, (process, _) in running.items() if process.exitcode is not None]:
                process, job = running.pop(place)
                if process.exitcode:
                    raise UserError(f"{job.folder} ended with status {process.exitcode}")
                yield job
    finally:
        for process, _ in running.values():
            process.terminate()
        for process, _ in running.values():
            process.join()


def _work(job: Job, gpu: int, threads: int) -> None:
    if job.device == "cuda":
        torch.cuda.set_device(gpu)
    torch.set_num_threads(threads)
    try:
        job.train(quiet=True)
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
