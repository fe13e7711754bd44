"""One self-contained HTML page about one or more runs."""

import base64
import hashlib
import math
import os
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment

from binac_fast.errors import UserError, first_line
from binac_fast.runs.disk import write_bytes
from binac_fast.runs.folder import latest_run
from binac_fast.runs.report.figures import Logs, curves, families, totals
from binac_fast.runs.report.notices import warnings_of
from binac_fast.runs.report.transcripts import excerpt

NAME = "report.html"
MARK = b"<!doctype html><!-- binac-fast report -->\n"
MOST_POINTS = 1000  # of a curve
TRANSCRIPT_BYTES = 6_000_000  # over all runs


def report(*runs: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Write a page about the runs, or the latest one, and return its path.

    Without `out` that is report.html in the folder of a single run, else in the current directory.
    """
    folders = list({Path(run).resolve(): Path(run) for run in runs}.values()) or [latest_run()]
    logs = [Logs.read(folder) for folder in folders]
    path = Path(out) if out else folders[0] / NAME if len(folders) == 1 else Path(NAME)
    try:
        if os.path.lexists(path) and not _is_report(path):
            raise UserError(f"{path} exists and is not a report, so it was left alone")
        write_bytes(path, MARK + _render(_content(logs)).encode())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
    return path


def leave_report(run: Path, say: Callable[[str], None]) -> None:
    """Write the report at the end of training. A failure is only mentioned, so that it hides no earlier error."""
    try:
        say(f"Curves and transcripts are in {report(run)}")
    except Exception as error:
        say(f"No report was written: {first_line(error)}")


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MARK)) == MARK


def _content(runs: Sequence[Logs]) -> dict[str, Any]:
    width = max(1, math.ceil(max(len(run.metrics) for run in runs) / MOST_POINTS))
    names = _names([run.folder for run in runs])
    return {
        "steps_a_point": width,
        "families": families(runs, names),
        "runs": [
            {
                "name": name,
                "settings": run.shown,
                "warnings": warnings_of(run),
                "train": curves(run.metrics, width),
                "eval": curves(run.evaluations, 1),
                "totals": totals(run),
                "transcripts": excerpt(run.folder / "samples.jsonl", TRANSCRIPT_BYTES // len(runs)),
            }
            for run, name in zip(runs, names, strict=True)
        ],
    }


def _names(folders: Sequence[Path]) -> list[str]:
    """Name the runs by as few of their paths' last parts as tell them apart."""
    paths = [folder.resolve().parts for folder in folders]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(paths):
        depth += 1
    return [str(Path(*parts[-depth:])) for parts in paths]


def _render(content: dict[str, Any]) -> str:
    """The runs' text enters the page only as escaped JSON, and its policy lets no other script run or load."""

    def asset(name: str) -> str:
        return files(__name__).joinpath(name).read_text(encoding="utf-8")

    script = "\n".join(asset(f"{name}.js") for name in ("elements", "charts", "transcripts", "page"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment = Environment()
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.from_string(asset("page.html"))
    return page.render(content=content, style=asset("page.css"), script=script, digest=digest)
