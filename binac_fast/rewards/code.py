"""The code grader: a reply passes when every assert is seen to hold, outside the process that runs its code."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from binac_fast.errors import UserError
from binac_fast.rewards.columns import Texts, rows
from binac_fast.rewards.programs import find_program
from binac_fast.rewards.score import Failure, Results, Score, Verdict
from binac_fast.rewards.workers import in_parallel

CPU_SECONDS = 10  # per reply, for all of its tests

# The sandbox is imported as a top-level package, so nothing else of the project is loaded or left on the path.
_LAUNCH = (
    "import sys; sys.path.append({here!r}); from sandbox.supervisor import main; sys.path.pop(); "
    "sys.dont_write_bytecode = True; main({folder!r}, {cpu_seconds!r}, {confined!r}, {libraries!r})"
)
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


@dataclass(frozen=True)
class _Run:
    failures: list[str]  # one per test; "" where it passed
    output: str
    parsed: bool


def code_reward(
    completions: Texts,
    test_list: Sequence[Sequence[str] | None],
    test_setup_code: Sequence[str | None] | None = None,
    unsafe: bool = False,
    starter_code: Sequence[str | None] | None = None,
    **_: Any,
) -> Results[Score]:
    """1 where a reply's code passes all of its asserts, else 0. `starter_code` runs before it."""

    def score(run: _Run) -> Score:
        passed, total = run.failures.count(""), len(run.failures)
        return Score(passed == total, run.parsed or passed == total, Verdict(f"{passed} of {total} tests passed."))

    table = rows(completions, test_list=test_list, test_setup_code=test_setup_code, starter_code=starter_code)
    return Results(score(run) if isinstance(run, _Run) else run for run in _run_all(table, unsafe))


def code_diagnostics(
    completions: Texts,
    visible_tests: Sequence[Sequence[str]],
    test_setup_code: Sequence[str | None] | None = None,
    unsafe: bool = False,
) -> list[str]:
    """What a user would see on running each reply against its visible tests."""
    table = rows(completions, visible_tests=visible_tests, test_setup_code=test_setup_code, starter_code=None)
    return [_describe(run, tests) for run, tests in zip(_run_all(table, unsafe), visible_tests, strict=True)]


@cache
def require_sandbox() -> None:
    """Raise UserError unless this machine can confine generated code."""
    run = _run(("def one(): return 1", True), ["assert one() == 1"], "", confined=True)
    if reason := run.reason if isinstance(run, Failure) else run.failures[0]:
        raise UserError(
            f"generated code cannot be confined here ({reason}); the sandbox needs Landlock (Linux 5.13) and "
            "libseccomp2. Pass --unsafe-code to run it with your own rights"
        )


def _describe(run: _Run | Failure | None, tests: Sequence[str]) -> str:
    """Each outcome stands before its test, so that it survives when the text is shortened."""
    if not isinstance(run, _Run):
        return "No test could be run." if tests else ""
    lines = [
        f"{'failed: the code ' + failure if failure else 'passed'}\n  {test}"
        for test, failure in zip(tests, run.failures, strict=True)
    ]
    return "\n".join([*lines, f"Output:\n{run.output}"] if run.output else lines)


def _run_all(table: list[tuple[Any, ...]], unsafe: bool) -> list[_Run | Failure | None]:
    confined = unsafe is not True  # a data set's column of that name must not lift the sandbox
    if confined:
        require_sandbox()
    for _, tests, setup, starter in table:
        if tests is not None and (isinstance(tests, str) or not all(isinstance(test, str) for test in tests)):
            raise UserError("each completion's tests must be a list of strings")
        if not isinstance(setup, str | None) or not isinstance(starter, str | None):
            raise UserError("each completion's `test_setup_code` and `starter_code` must be one string")

    def job(reply: str, tests: Sequence[str], setup: str, starter: str) -> Callable[[], _Run | Failure]:
        program = find_program(reply, " ".join([setup, *tests]), starter)  # on this thread: parsing is not thread-safe
        return partial(_run, program, list(tests), setup, confined)

    jobs = [
        None if tests is None else job(reply, tests, setup or "", starter or "")
        for reply, tests, setup, starter in table
    ]
    return in_parallel(lambda run: run() if run else None, jobs)


def _run(program: tuple[str, bool], tests: list[str], setup: str, confined: bool) -> _Run | Failure:
    if not any(test.strip() for test in tests):
        return Failure("the problem has no tests")
    code, parsed = program
    launch = _LAUNCH.format(
        here=str(Path(__file__).parent),
        libraries=_libraries(),
        folder=tempfile.gettempdir(),
        cpu_seconds=CPU_SECONDS,
        confined=confined,
    )
    process = subprocess.run(
        [sys.executable, "-S", "-P", "-X", "utf8", "-W", "ignore", "-c", launch],
        input=json.dumps([code, setup, tests]),
        capture_output=True,
        text=True,
        env=_ENVIRONMENT | {"LD_LIBRARY_PATH": _library_path()},
        start_new_session=True,
    )
    if process.returncode:
        return Failure(f"the sandbox ended with status {process.returncode}: {_last_line(process.stderr)}")
    outcome = json.loads(process.stdout)
    if not outcome["report"]:  # the reply's code has not run, so it cannot be the cause
        return Failure(f"the tests could not start: {outcome['stopped'] or _last_line(outcome['output'])}")
    failures = outcome["report"][1:]
    if outcome["stopped"]:  # a reply that passes a limit fails, even if the tests ended before that was seen
        del failures[len(tests) - 1 :]
    failures += [outcome["stopped"] or "exited before the test ended"] * (len(tests) - len(failures))
    return _Run(failures, outcome["output"], parsed)


def _libraries() -> dict[str, list[str]]:
    """Each folder to import from, with what may be read of it. None that holds the working folder is one."""
    given = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    libraries = {str(folder): _packages(folder) for folder in given if not Path.cwd().is_relative_to(folder)}
    return libraries | {folder: [folder] for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))}


def _packages(folder: Path) -> list[str]:
    """Its modules and packages, with the shared libraries that wheels keep beside them, and none of its other files."""
    entries = [*folder.glob("*.py"), *folder.glob("*.so"), *folder.glob("*.libs")]
    return [str(path) for path in (*entries, *(start.parent for start in folder.glob("*/__init__.py")))]


def _library_path() -> str:
    """Some interpreters need it to start. A relative entry would let the checker load from the scratch folder."""
    return ":".join(entry for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry.startswith("/"))


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
