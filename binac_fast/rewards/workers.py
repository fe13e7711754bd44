"""Worker processes that can be killed, for checks that may never return.

They are plain subprocesses: `multiprocessing` would fork a threaded trainer or import the user's script again.
"""

import atexit
import json
import os
import resource
import selectors
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from binac_fast.rewards.score import Failure, Score

CPU_SECONDS = 5.0  # per job; processor time, so that a busy machine changes no score
WALL_SECONDS = 120.0  # per job, with the worker's imports
_MEMORY_BYTES = 2 << 30
WORKERS = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)
_threads = cache(lambda: ThreadPoolExecutor(WORKERS))
os.register_at_fork(after_in_child=_threads.cache_clear)  # a forked child has none of its parent's threads


def in_parallel(function: Callable[..., Any], rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Return `function(*row)` for each row. All callers share the same WORKERS threads."""
    return list(_threads().map(lambda row: function(*row), rows))


class Pool:
    """Runs `check` of a module in workers that start on demand. Arguments and results are JSON."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._idle: list[subprocess.Popen[bytes]] = []
        atexit.register(lambda: list(map(_stop, self._idle)))
        os.register_at_fork(after_in_child=self._idle.clear)  # a forked child must not share its parent's pipes

    def check(self, *arguments: Any) -> Any:
        """Run one job. Return its result, a Failure if it broke, or a Score of 0 if it used up its time."""
        worker, line = self._take(), b""
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError), selectors.DefaultSelector() as selector:
            worker.stdin.write(json.dumps([CPU_SECONDS, arguments]).encode() + b"\n")
            worker.stdin.flush()
            selector.register(worker.stdout, selectors.EVENT_READ)
            line = worker.stdout.readline() if selector.select(WALL_SECONDS) else b""
        if line.endswith(b"\n"):
            self._idle.append(worker)
            result, error = json.loads(line)
            return Failure(error) if error else result
        status = _stop(worker)
        if status == -signal.SIGPROF:  # a Failure would let a policy dodge its penalty with 9^{9^{9^9}}
            return Score(0.0, error=f"the check was stopped after {CPU_SECONDS:g} s")
        return Failure(f"the grader's worker gave no answer (exit status {status})")

    def _take(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                _stop(worker)
            return worker
        return subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({self._module!r})"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the trainer, which may want to finish its step
        )


def _stop(worker: subprocess.Popen[bytes]) -> int:
    with suppress(BrokenPipeError), worker:
        worker.kill()
    return worker.wait()


def serve(module: str) -> None:
    """Run jobs in a worker until its parent closes the pipe, or the kernel's timer kills it."""
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that a library's prints do not mix with the results
    check = import_module(module).check
    with suppress(ValueError, OSError):  # the limit is lower already, or this system has none
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    for line in sys.stdin:
        seconds, arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # with no handler it also ends a loop in C
        try:
            outcome = [check(*arguments), ""]
        except Exception as error:
            outcome = [None, f"{type(error).__name__}: {error}"]
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(outcome), file=results, flush=True)
