"""An arm is the runs of one recipe, one for each seed. Arms share a table if they answered the same problems."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from binac_fast.comparison.results import INCIDENTAL, Result
from binac_fast.config import short_name
from binac_fast.errors import UserError
from binac_fast.runs.report.figures import families

SAME_PROBLEMS = "give them the same data, --eval-size, --eval-split and --max-prompt-tokens, or compare them apart"


@dataclass(frozen=True)
class Arm:
    name: str
    runs: Sequence[Result]

    def __post_init__(self) -> None:
        first = self.runs[0]
        seen: dict[int, Result] = {}
        for run in self.runs:
            if (twin := seen.setdefault(run.seed, run)) is not run:
                raise UserError(f"{twin.logs.folder} and {run.logs.folder} have the same settings and seed; give one")
            if run.problems != first.problems:
                raise UserError(
                    f"the problems of {self.name} changed between {first.logs.folder} and {run.logs.folder}"
                )

    @property
    def task(self) -> str:
        return _task(self.runs[0])

    @property
    def revises(self) -> bool:
        return self.runs[0].revises


def run_name(seed: int) -> str:
    """Return the name of a seed's folder, inside its recipe's."""
    return f"seed-{seed}"


def arms_of_runs(folders: Sequence[Path]) -> dict[Path, Arm]:
    """Group the runs that differ only in their seed. Each arm is returned under the first of its folders."""
    results, arms = [Result.read(folder) for folder in folders], {}
    for task in dict.fromkeys(map(_task, results)):
        runs = [run for run in results if _task(run) == task]
        logs = [
            replace(run.logs, settings={name: v for name, v in run.logs.settings.items() if name not in INCIDENTAL})
            for run in runs
        ]
        for family in families(logs, [str(run.logs.folder) for run in runs]):
            members = [runs[index] for index in family["runs"]]
            name = _recipe_name(members) or family["label"]
            arms[members[0].logs.folder] = Arm(name, sorted(members, key=lambda run: run.seed))
    return arms


def by_task(arms: Sequence[Arm]) -> dict[str, list[Arm]]:
    """Return each task's arms, which must all have been evaluated on the same problems."""
    tasks: dict[str, list[Arm]] = {}
    for arm in arms:
        tasks.setdefault(arm.task, []).append(arm)
    for task, members in tasks.items():
        first, *others = members
        for arm in others:
            if not _same_problems(first.runs[0], arm.runs[0]):
                raise UserError(
                    f"{first.name} and {arm.name} were evaluated on different problems of {task}; {SAME_PROBLEMS}"
                )
        names = Counter(arm.name for arm in members)
        members[:] = [
            replace(arm, name=str(arm.runs[0].logs.folder)) if names[arm.name] > 1 else arm for arm in members
        ]
    return tasks


def _task(run: Result) -> str:
    return short_name(run.logs.settings["task"])


def _recipe_name(runs: Sequence[Result]) -> str | None:
    """Return the name under which an earlier comparison trained these runs, if one did."""
    folders = [run.logs.folder.resolve() for run in runs]
    expected = [folders[0].with_name(run_name(run.seed)) for run in runs]
    return folders[0].parent.name if folders == expected else None


def _same_problems(one: Result, other: Result) -> bool:
    """The hash also covers the training problems and the worked examples, so where it differs the questions decide."""
    sets = [(run.logs.settings.get("eval_split"), run.logs.evaluations[-1].get("problems")) for run in (one, other)]
    if sets[0] != sets[1]:
        return False
    return one.problems == other.problems or (bool(one.questions) and one.questions == other.questions)
