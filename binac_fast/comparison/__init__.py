"""Train recipes on several seeds, or take finished runs, and write the tables and curves that compare them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from binac_fast.comparison.arms import Arm, arms_of_runs, by_task
from binac_fast.comparison.results import CLOCKS, Result
from binac_fast.config import expanded, flag, read_settings
from binac_fast.config.file import overlaid
from binac_fast.errors import UserError, one_line, require_extra
from binac_fast.runs.disk import write_bytes, writing
from binac_fast.runs.folder import RUNS, RunFolder
from binac_fast.runs.records import Line

Location = str | os.PathLike[str]

SEEDS = 3
MARK = ".comparison"  # an empty file, which shows that the folder's tables are ours to replace
MARKDOWN, LATEX, CURVES = "comparison.md", "comparison.tex", "comparison.svg"
ARMS_CSV, RUNS_CSV = "comparison.csv", "comparison-runs.csv"


@dataclass(frozen=True)
class Comparison:
    """A comparison's folder, and the rows of its two CSV files."""

    path: Path
    arms: list[Line] = field(repr=False)
    runs: list[Line] = field(repr=False)


def compare(
    *sources: Location,
    seeds: int | None = None,
    first_seed: int | None = None,
    jobs: int = 1,
    clock: Literal["wall", "processor"] = "wall",
    out: Location | None = None,
    config: Location | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Comparison:
    """Compare recipes and finished runs' folders. On each task, the first of them is the baseline.

    Each recipe is trained on `seeds` seeds, `jobs` runs at a time. Runs that are already in `out` are kept or resumed.
    The other keywords, and the settings in the file `config`, outrank those of every recipe.
    """
    require_extra("compare", "a comparison", "matplotlib", "scipy")
    if clock not in CLOCKS:
        raise UserError(f"--clock takes {' or '.join(CLOCKS)}, not {clock!r}")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("start a comparison without torchrun; --jobs trains one run on each GPU")
    settings = overlaid(read_settings(config) if config else {}, settings)
    shared_out = settings.pop("out", None)
    folder = Path(expanded(out or shared_out or RUNS / "compare"))
    paths = _distinct(sources)
    files = [path for path in paths if not path.is_dir()]
    arms = arms_of_runs([path for path in paths if path.is_dir()])
    by_task(list(arms.values()))  # runs that do not compare are refused before anything is trained

    def say(text: str) -> None:
        if not quiet:
            print(text, flush=True)

    if files:
        from binac_fast.comparison import recipes, training  # finished runs are compared without loading torch

        planned = recipes.plan(files, settings, _seed_range(seeds, first_seed), folder)
        training.require_jobs(jobs, planned)
    elif unused := [*settings, *["seeds"] * (seeds is not None), *["first_seed"] * (first_seed is not None)]:
        raise UserError(f"{flag(unused[0])} is for training recipes, and only finished runs were given")
    with _holding(folder):
        if files:
            training.train_unfinished(planned, jobs, quiet, say)
            for recipe in planned:
                arms[recipe.file] = Arm(recipe.name, [Result.read(run) for run in recipe.runs.values()])
        return _write([arms[path] for path in paths if path in arms], clock, folder, say)


def _distinct(sources: Sequence[Location]) -> list[Path]:
    """Return the paths in their order. One that is given twice keeps its first place."""
    if not sources:
        raise UserError("name the recipes or the finished runs to compare")
    paths: dict[Path, Path] = {}
    for source in sources:
        path = Path(expanded(source))
        if not path.exists():
            raise UserError(f"there is no recipe or run at {path}")
        paths.setdefault(path.resolve(), path)
    return list(paths.values())


def _seed_range(seeds: int | None, first_seed: int | None) -> range:
    count, first = SEEDS if seeds is None else seeds, 1 if first_seed is None else first_seed
    if not isinstance(count, int) or count < 1:
        raise UserError(f"--seeds is the number of runs of each recipe, and must be at least 1, not {count!r}")
    if not isinstance(first, int) or first < 0:
        raise UserError(f"--first-seed must be a whole number from 0 up, not {first!r}")
    return range(first, first + count)


@contextmanager
def _holding(folder: Path) -> Iterator[None]:
    """Lock the comparison's folder, unless writing there would replace a file that no comparison wrote."""
    taken = [folder / name for name in (MARKDOWN, LATEX, CURVES, ARMS_CSV, RUNS_CSV) if (folder / name).exists()]
    if taken and not (folder / MARK).exists():
        raise UserError(f"{taken[0]} was not written by a comparison, so it was left alone; give another --out")
    with closing(RunFolder(folder)):
        with writing(folder):
            write_bytes(folder / MARK, b"")
        yield


def _write(arms: Sequence[Arm], clock: str, folder: Path, say: Callable[[str], None]) -> Comparison:
    from binac_fast.comparison import chart, findings, formats, tables  # these need the extra

    tasks = by_task(arms)
    found = [finding for task, members in tasks.items() for finding in findings.on_task(task, members, clock)]
    shown = tables.tables(found)
    result = Comparison(folder, findings.arm_rows(found), findings.run_rows(found))
    texts = {
        MARKDOWN: f"{formats.markdown(shown)}\n![Accuracy against tokens and time]({CURVES})\n",
        LATEX: formats.latex(shown),
        CURVES: chart.svg(tasks, clock),
        ARMS_CSV: formats.csv_text(result.arms),
        RUNS_CSV: formats.csv_text(result.runs),
    }
    with writing(folder):
        for name, text in texts.items():
            write_bytes(folder / name, text.encode())
    say(f"\n{formats.markdown(shown)}\nThe tables and the curves are in {one_line(str(folder / 'comparison'))}.*")
    return result
