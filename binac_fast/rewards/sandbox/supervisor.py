"""Starts the solution and the checker, holds them to their limits, and prints the outcome as JSON."""

# pathlib is slow to import, and every reply starts a new interpreter.
# ruff: noqa: PTH102, PTH118, PTH123, PTH208

import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder

from . import checker, solution
from .confine import FILE_BYTES, confine, limit
from .remote import Lost, Solution

OUTPUT_BYTES = 16 << 20
KEPT_OUTPUT_BYTES = 1000
MAX_THREADS = 64
MAX_FILES = 256
SLEEP_PER_CPU_SECOND = 2
_POLL_SECONDS = 0.05


def main(folder: str, cpu_seconds: int, confined: bool, libraries: dict[str, list[str]]) -> None:
    """The job waits on standard input, and only the checker reads it: no test is ever in the solution's memory."""
    readable = [*sys.path, *(path for paths in libraries.values() for path in paths)]
    sys.path += libraries
    PathFinder.find_spec("-")  # imports remember each folder's listing, which may be unreadable later
    scratch = os.path.join(folder, f"binac-code-{os.urandom(8).hex()}")
    os.mkdir(scratch, 0o700)
    try:
        outcome = _run(scratch, cpu_seconds, readable if confined else None)
    finally:
        (import_module("shutil").rmtree if os.listdir(scratch) else os.rmdir)(scratch)  # shutil is slow to import
    print(json.dumps(outcome))


def _run(scratch: str, cpu_seconds: int, readable: list[str] | None) -> dict[str, object]:
    requests, replies, report, output = (os.pipe() for _ in range(4))  # each (read end, write end)

    def enter(*keep: int) -> None:
        os.dup2(output[1], 1)
        os.dup2(output[1], 2)
        for descriptor in {*requests, *replies, *report, *output} - {*keep}:
            os.close(descriptor)
        os.chdir(scratch)
        os.environ.update(HOME=scratch, TMPDIR=scratch)
        sys.set_int_max_str_digits(0)
        limit(cpu_seconds)
        if readable is not None:
            confine(readable, scratch)

    def run_solution() -> None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        enter(requests[0], replies[1])
        solution.serve(os.fdopen(requests[0], "rb"), os.fdopen(replies[1], "wb"))

    def run_checker() -> None:
        code, setup, tests = json.load(sys.stdin)
        enter(requests[1], replies[0], report[1])
        remote = Solution(os.fdopen(requests[1], "wb"), os.fdopen(replies[0], "rb"))
        checker.check(code, setup, tests, remote, os.fdopen(report[1], "w"))

    children = [_fork(run_solution), _fork(run_checker)]
    try:
        for descriptor in (*requests, *replies, report[1], output[1]):
            os.close(descriptor)
        lines, printed, stopped = _watch(report[0], output[0], children, scratch, SLEEP_PER_CPU_SECOND * cpu_seconds)
    finally:
        statuses = [_kill(child) for child in children]
    stopped = stopped or ("ran out of time" if -signal.SIGXCPU in statuses else "")
    return {"report": [json.loads(line) for line in lines], "output": printed, "stopped": stopped}


def _fork(work: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setpgid(0, 0)
        work()
    except (Lost, EOFError, BrokenPipeError):  # the other process has ended
        os._exit(0)  # before a file is finalised, which from Python 3.13 on would print the broken pipe
    except BaseException as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(0)


def _kill(pid: int) -> int:
    """Ends a child, with whatever it forked if it was not confined. Returns its exit status."""
    for kill in (os.kill, os.killpg):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _watch(report: int, output: int, children: list[int], scratch: str, sleep: float) -> tuple[list[bytes], str, str]:
    """Read until the checker ends or a limit is passed. Return its report, the start of the output, and that limit.

    The kernel limits processor time, and `sleep` the seconds in which no thread wants a processor. Waiting for one
    counts as neither, so a busy machine changes no score.
    """
    reported, printed, size, stopped = b"", b"", 0, ""
    sources, tick = [output, report], time.monotonic() + _POLL_SECONDS
    while report in sources and not stopped:
        for source in select.select(sources, [], [], max(tick - time.monotonic(), 0))[0]:
            if not (chunk := os.read(source, 1 << 16)):
                sources.remove(source)
            elif source == report:
                reported += chunk
            else:
                printed, size = (printed + chunk)[:KEPT_OUTPUT_BYTES], size + len(chunk)
        states = [state for child in children for state in _thread_states(child)]
        if time.monotonic() >= tick:  # by the clock alone: a process that has just printed is always awake
            sleep -= 0 if b"R" in states else _POLL_SECONDS
            tick = time.monotonic() + _POLL_SECONDS
        stopped = "ran out of time" if sleep < 0 else _excess(size, len(states), scratch)
    return reported.split(b"\n")[:-1], printed.decode(errors="replace"), stopped


def _thread_states(pid: int) -> list[bytes]:
    """Return each thread's state, which is R if it runs or is ready to. The list is empty where there is no /proc."""
    states = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/stat", "rb") as stat:  # it may have ended
                states.append(stat.read().rpartition(b") ")[2][:1])
    return states


def _excess(printed: int, threads: int, scratch: str) -> str:
    """Check the limits that the kernel cannot set for one process. Return the one that is passed, or ""."""
    if printed > OUTPUT_BYTES:
        return "printed too much"
    if threads > MAX_THREADS:
        return "started too many threads"
    names, size = os.listdir(scratch), 0
    for name in names[:MAX_FILES]:
        with suppress(FileNotFoundError):
            size += os.lstat(os.path.join(scratch, name)).st_size
    return "wrote too much to disk" if len(names) > MAX_FILES or size > FILE_BYTES else ""
