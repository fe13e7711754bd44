"""From recipes to the runs that a comparison needs. What can be checked without training is checked here."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from binac_fast.comparison.arms import SAME_PROBLEMS, run_name
from binac_fast.comparison.results import INCIDENTAL, is_finished, question
from binac_fast.config import flag, read_settings, short_name
from binac_fast.config.file import overlaid
from binac_fast.errors import UserError
from binac_fast.runs.settings import given_settings, read_given
from binac_fast.runs.start import Start, fresh
from binac_fast.runs.state import checkpoints, read_state
from binac_fast.runs.stored import storable
from binac_fast.trainer.problems import read_task

DEFAULTS = {"keep_checkpoints": 1}  # checkpoints are most of a run's size, and a comparison has many runs


@dataclass(frozen=True)
class Recipe:
    file: Path
    settings: dict[str, Any]  # keywords for `train`
    start: Start  # what those settings come to
    runs: dict[int, Path]  # each seed's folder

    @property
    def name(self) -> str:
        return self.file.stem


def plan(files: Sequence[Path], shared: Mapping[str, Any], seeds: range, out: Path) -> list[Recipe]:
    """Read the recipes. Each of the `shared` settings outranks the recipes whose method or task has that setting."""
    if "seed" in shared:
        raise UserError("a comparison sets --seed itself; give --seeds and --first-seed")
    by_name: dict[str, Path] = {}
    for file in files:
        if (twin := by_name.setdefault(file.stem, file)) != file:
            raise UserError(f"an arm is named after its recipe's file, so rename one of {twin} and {file}")
    own = {file: DEFAULTS | read_settings(file) for file in files}
    known = {file: _known_names(file, overlaid(own[file], shared)) for file in files}
    recipes = []
    for file in files:
        of_others = set().union(*known.values()) - known[file]
        settings = overlaid(own[file], {name: value for name, value in shared.items() if name not in of_others})
        with naming(file):
            start = fresh(given_settings(None, settings))
        recipes.append(Recipe(file, settings, start, {seed: out / file.stem / run_name(seed) for seed in seeds}))
        _require_unchanged(recipes[-1])
    if not all(is_finished(run) for recipe in recipes for run in recipe.runs.values()):
        _require_same_questions(recipes)
    return recipes


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the recipe or the run in front of an error's message."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _known_names(file: Path, settings: Mapping[str, Any]) -> set[str]:
    with naming(file):
        names = set(read_given(settings).kind.model_fields)
    return names - {"checker"} if settings.get("method") == "grpo" else names  # GRPO reads no diagnostics


def _require_unchanged(recipe: Recipe) -> None:
    for run in recipe.runs.values():
        if (saved := checkpoints(run)) and (change := next(_changes(recipe.start, read_state(saved[max(saved)])), "")):
            raise UserError(
                f"{recipe.file} or a flag has changed since {run} was started: {change}; "
                f"undo that, remove {run.parent}, or give another --out"
            )


def _changes(start: Start, state: Mapping[str, Any]) -> Iterator[str]:
    """Yield, in words, each way in which a new run would differ from the one that saved this state."""
    config, code = start.config, start.origin.contents
    stored_code = state.get("origin", {}).get("contents", {})
    free = {"seed", *INCIDENTAL, *(["steps"] if config.epochs else [])}  # a run stores the steps that its epochs gave
    for name, value in storable(config).items():
        default = type(config).model_fields[name].get_default(call_default_factory=True, validated_data={})
        before = state["config"].get(name, default)
        if name not in free and value != before:
            yield f"{flag(name)} was {before!r} and is now {value!r}"
        elif name in stored_code and stored_code[name] != code.get(name):
            yield f"the file that {flag(name)} names was edited"


def _require_same_questions(recipes: Sequence[Recipe]) -> None:
    """Read every recipe's problems, so that missing data or unequal test sets show before hours of training."""
    firsts: dict[str, tuple[Recipe, list[str]]] = {}
    for recipe in recipes:
        config = recipe.start.config
        with naming(recipe.file):
            questions = sorted(question(problem.messages) for problem in read_task(config, training=True).test)
            if not questions:
                raise UserError("a comparison needs problems to evaluate on: give --eval-size above 0")
        first, expected = firsts.setdefault(task := short_name(config.task), (recipe, questions))
        if questions != expected or config.eval_split != first.start.config.eval_split:
            raise UserError(
                f"{first.file} and {recipe.file} would be evaluated on different problems of {task}; {SAME_PROBLEMS}"
            )
