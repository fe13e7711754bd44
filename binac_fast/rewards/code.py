"""The code grader: a reply passes when every assert is seen to hold, outside the process that runs its code."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from binac_fast.errors import UserError
from binac_fast.rewards.columns import Texts, rows
from binac_fast.rewards.programs import find_program
from binac_fast.rewards.score import Failure, Results, Score, Verdict
from binac_fast.rewards.workers import in_parallel

CPU_SECONDS = 10  # per reply, for all of its tests

# The sandbox is imported as a top-level package, so nothing else of the project is loaded or left on the path.
_LAUNCH = (
    "import sys; sys.path.append({here!r}); from sandbox.supervisor import main; sys.path.pop(); "
    "sys.dont_write_bytecode = True; main(*{arguments!r})"
)
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


class _Run(NamedTuple):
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
    """List the tests with their outcomes. Each outcome comes first, so that it survives if the text is shortened."""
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
    jobs: list[tuple[tuple[str, bool], Any, str]] = []
    for reply, tests, setup, starter in table:  # on this thread, since parsing is not thread-safe
        if tests is not None and (isinstance(tests, str) or not all(isinstance(test, str) for test in tests)):
            raise UserError("each completion's tests must be a list of strings")
        if not isinstance(setup, str | None) or not isinstance(starter, str | None):
            raise UserError("each completion's `test_setup_code` and `starter_code` must be one string")
        tests, setup = None if tests is None else list(tests), setup or ""
        jobs.append((find_program(reply, " ".join([setup, *(tests or [])]), starter or ""), tests, setup))
    return in_parallel(lambda code, tests, setup: None if tests is None else _run(code, tests, setup, confined), jobs)


def _run(program: tuple[str, bool], tests: list[str], setup: str, confined: bool) -> _Run | Failure:
    if not any(test.strip() for test in tests):
        return Failure("the problem has no tests")
    code, parsed = program
    folders = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    libraries = {str(folder): paths for folder in folders if (paths := _installed_in(folder))}
    libraries |= {path: [path] for path in map(str, sys.path) if path.endswith(("site-packages", "dist-packages"))}
    arguments = tempfile.gettempdir(), CPU_SECONDS, confined, libraries
    launch = _LAUNCH.format(here=str(Path(__file__).parent), arguments=arguments)
    # Some interpreters need this path to start. A relative entry would let the checker load from the scratch folder.
    absolute = [entry for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry.startswith("/")]
    process = subprocess.run(
        [sys.executable, "-S", "-P", "-X", "utf8", "-W", "ignore", "-c", launch],
        input=json.dumps([code, setup, tests]),
        capture_output=True,
        text=True,
        env=_ENVIRONMENT | {"LD_LIBRARY_PATH": ":".join(absolute)},
        start_new_session=True,
    )
    if process.returncode:
        return Failure(f"the sandbox ended with status {process.returncode}: {process.stderr.strip()[-200:]}")
    outcome = json.loads(process.stdout)
    if not outcome["report"]:  # the reply's code has not run, so it cannot be the cause
        return Failure(f"the tests could not start: {outcome['stopped'] or outcome['output'].strip()}")
    failures = outcome["report"][1:]
    if outcome["stopped"]:  # a reply that passes a limit fails, even if the tests ended before that was seen
        del failures[len(tests) - 1 :]
    failures += [outcome["stopped"] or "exited before the test ended"] * (len(tests) - len(failures))
    return _Run(failures, outcome["output"], parsed)


@cache
def _installed_in(folder: Path) -> list[str]:
    """List what pip has installed into a folder of PYTHONPATH. Its other files may hold the user's secrets or tests."""
    records = "\n".join(record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return [str(folder / name) for name in set(re.findall(r"^\w[^/,]*", records, re.M))]
