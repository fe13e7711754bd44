"""`binac solve --input FILE --output FILE`: a line of answers for each row."""

import hashlib
import json
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from binac_fast.config import marked
from binac_fast.data import Table, read_table
from binac_fast.data.columns import cell
from binac_fast.data.table import Row
from binac_fast.errors import Interrupted, UserError
from binac_fast.inference.journal import Journal, json_line
from binac_fast.inference.posing import Poser
from binac_fast.inference.rows import naming, pose_rows
from binac_fast.inference.solver import Solver, Turns, turn_summary
from binac_fast.problem import Problem
from binac_fast.runs.disk import write_bytes
from binac_fast.runs.origin import adapter_digest
from binac_fast.runs.start import Start

LOG_SECONDS = 10  # between lines of progress, where there is no terminal for a bar


def solve_file(start: Start, source: str, output: Path, say: Callable[[str], None]) -> None:
    if output.suffix.lower() != ".jsonl":
        raise UserError(f"--output {output} is written as JSON Lines, so its name must end in .jsonl")
    _require_new(output)
    table = read_table(source, "test")
    if table.repeats:
        raise UserError(f"{source} is over the limit on size; split it")
    problems = pose_rows(table, Poser(start), _columns(start, table))
    keys = list(_keys(problems))
    with _journal(output, _identity(start), len(keys)) as journal:
        left = [index for index, key in enumerate(keys) if key not in journal.answers]
        if len(left) < len(keys):
            say(f"{len(keys) - len(left):,} of {len(keys):,} rows are answered in {journal.path}")
        failures: dict[int, UserError] = {}
        with Solver(start) as solver:
            solver.describe(say)
            for index in left:
                with naming(table.rows[index].origin):
                    solver.require_fit(problems[index])
            with _progress(len(keys) - len(left), len(keys), say) as advance:

                def done(place: int, result: Turns | UserError) -> None:
                    if isinstance(result, UserError):
                        failures[left[place]] = result
                    else:
                        journal.add(keys[left[place]], list(map(turn_summary, result)))
                    advance()

                solver.solve_each({index + 1: problems[index] for index in left}, done)
        if failures:
            others = f" ({len(failures):,} rows failed)" if len(failures) > 1 else ""
            raise UserError(f"{table.rows[min(failures)].origin}: {failures[min(failures)]}{others}")
        answers = [journal.answers[key] for key in keys]
        _require_new(output)
        write_bytes(output, b"".join(map(_line, table.rows, answers)))
    cut_off = sum(turns[-1]["cut_off"] for turns in answers)
    say(f"Wrote {len(keys):,} answers to {output}" + (f"; --max-new-tokens cut off {cut_off:,}" if cut_off else ""))


def _require_new(output: Path) -> None:
    if os.path.lexists(output):
        raise UserError(f"--output {output} exists already; name a new file")


def _columns(start: Start, table: Table) -> dict[str, str]:
    """Return --column's choices by role. A choice that comes from the run is dropped if this file lacks its column."""
    pairs = dict(pair.split("=", 1) for pair in start.config.column)
    stored = start.stored.get("column") == start.config.column

    def present(names: str) -> bool:
        choices = [name.split("+") for name in names.split(",")]
        found = any(all(cell(table.rows[0], part) is not None for part in parts) for parts in choices)
        return found or not names or names in table.columns

    return {role: name for role, name in pairs.items() if not stored or present(name)}


def _identity(start: Start) -> str:
    """Hash everything that the answers depend on, except the rows."""
    free = {*marked(type(start.config), change="on resume"), "max_prompt_tokens", "column"} - {"judge_max_tokens"}
    adapters = [folder and adapter_digest(folder) for folder in start.adapters.values()]
    return _digest([start.config.model_dump(mode="json", exclude=free), adapters])


def _keys(problems: Sequence[Problem]) -> Iterator[str]:
    """Key the rows by content, so that a row's answer still counts after other rows were mended or removed."""
    seen: Counter[str] = Counter()
    for problem in problems:
        seen[digest := _digest([problem.messages, dict(problem.columns)])] += 1
        yield f"{digest}.{seen[digest]}"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]


@contextmanager
def _journal(output: Path, identity: str, rows: int) -> Iterator[Journal]:
    try:
        journal = Journal(output.with_name(f"{output.name}.partial"), identity)
    except OSError as error:
        raise UserError(f"cannot write {error.filename or output}: {error.strerror}") from None
    needed = True
    try:
        yield journal
        needed = False
    except (KeyboardInterrupt, UserError, OSError) as error:
        kept = (
            f"; {len(journal.answers):,} of {rows:,} answers are kept in {journal.path}, and the same command goes on"
        )
        kept = kept if journal.answers else ""
        if isinstance(error, KeyboardInterrupt):
            raise Interrupted(signal.SIGINT, f"interrupted{kept}") from None
        cause = f"cannot write {output}: {error.strerror}" if isinstance(error, OSError) else error
        raise UserError(f"{cause}{kept}") from None
    finally:
        journal.close(needed=needed)


@contextmanager
def _progress(done: int, total: int, say: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    console, logged = Console(), time.monotonic()
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("", completed=done, total=total)

    def advance() -> None:
        nonlocal logged, done
        bar.advance(task)
        done += 1
        if bar.disable and (done == total or time.monotonic() > logged + LOG_SECONDS):
            logged = time.monotonic()
            say(f"{done:,}/{total:,} rows")

    with bar:
        yield advance


def _line(row: Row, turns: Sequence[Mapping[str, Any]]) -> bytes:
    return json_line({"input": row.values, "content": turns[-1]["content"], "turns": turns})
