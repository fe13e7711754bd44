"""`python -m study`: run what is not done yet, then write the tables and the curves."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import study
from binac_fast.cli import exit_status
from binac_fast.config import flag, read_settings
from binac_fast.errors import UserError
from binac_fast.runs.files import read_json, write_bytes, write_json, writing
from binac_fast.runs.folder import RunFolder, require_unused
from study.chart import draw
from study.design import SIZES, TASKS, Design
from study.findings import Findings, collect
from study.flags import parse_with_settings
from study.page import fill_page, read_page
from study.tables import sections
from study.trial import read_result
from study.workers import count_jobs, run_all

OUT = "runs/study"
RECORD = "study.json"


def main(arguments: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _study(**_parse(arguments)))


def _parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    own = argparse.ArgumentParser(
        "python -m study",
        usage="%(prog)s [flags]",
        description=study.__doc__,
        epilog="Flags of `binac train`, such as --model and --data, apply to every run, unless the study varies them. "
        f"Its own defaults: {_defaults('cpu')} on a CPU; {_defaults('cuda')} on a GPU; --out {OUT}.",
        allow_abbrev=False,
    )
    own.add_argument("--seeds", type=int, default=3, metavar="N", help="runs an arm [3]")
    own.add_argument("--jobs", type=int, metavar="N", help="runs at a time; one a GPU, or two on a CPU")
    own.add_argument("--page", type=Path, metavar="FILE.md", help="also refresh its marked tables, and FILE-curves.svg")
    return parse_with_settings(own, arguments)


def _defaults(device: str) -> str:
    sizes = " ".join(f"{flag(name)} {value}" for name, value in SIZES[device].items())
    return f"the tasks {' and '.join(TASKS[device])} with {sizes}"


def _study(seeds: int, jobs: int | None, page: Path | None, config: str | None, **flags: Any) -> None:
    settings = (read_settings(config) if config else {}) | flags
    out = Path(settings.pop("out", OUT))
    if page:
        read_page(page)
    design = Design.given(settings, seeds)
    at_once = count_jobs(design.device, jobs)
    if not (out / RECORD).exists():
        require_unused(out)
    with closing(RunFolder(out)):
        _require_same(out, design)
        run_all(out, design.trials(), at_once)
        _report(collect(design, partial(read_result, out)), out, page)


def _require_same(out: Path, design: Design) -> None:
    """Until a first run has started, a mistyped model or reward can still be corrected."""
    if not any(entry.is_dir() for entry in out.iterdir()):
        with writing(out):
            write_json(out / RECORD, design.identity)
    ours, theirs = design.identity, read_json(out / RECORD)
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise UserError(f"{out} holds a study with {flag(name)} {theirs.get(name, 'unset')}; give another --out")


def _report(findings: Sequence[Findings], out: Path, page: Path | None) -> None:
    tables = sections(findings)
    text = "\n\n".join(f"## {name.capitalize()}\n\n{table}" for name, table in tables.items())
    print(f"\n{text}\n\nThe tables, the curves and every run are in {out}")
    write_bytes(out / "findings.md", f"![curves](curves.svg)\n\n{text}\n".encode())
    draw(findings, out / "curves.svg")
    if page:
        fill_page(page, tables)
        draw(findings, page.with_name(f"{page.stem}-curves.svg"))


if __name__ == "__main__":
    sys.exit(main())
