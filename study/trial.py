"""One run of the study, from its settings to the figures that are kept of it."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import binac_fast
from binac_fast.errors import UserError
from binac_fast.runs.files import read_json, write_json, writing
from binac_fast.runs.folder import read_log
from binac_fast.runs.records import Line
from binac_fast.runs.state import checkpoints, read_progress
from binac_fast.trainer.evaluation import Evaluation
from study.design import Settings, Trial


@dataclass(frozen=True)
class Result:
    steps: list[Line]  # the lines of metrics.jsonl
    points: list[Line]  # each evaluation, with the training's cost so far and what its transcripts show

    @property
    def final(self) -> Line:
        return self.points[-1]


def is_done(out: Path, trial: Trial) -> bool:
    return _files(out, trial)[-1].exists()


def complete(out: Path, trial: Trial) -> None:
    """Continues from the run's last checkpoint. A leg's evaluation is written last, and marks it as done."""
    path = out / trial.name
    for leg, file in zip(trial.legs, _files(out, trial), strict=True):
        if not file.exists():
            settings: Settings = {"keep_checkpoints": 1} | trial.settings | {"token_budget": leg.token_budget}
            binac_fast.train(out=path, resume=True, quiet=True, **settings)
            test = binac_fast.evaluate(path, quiet=True, **leg.evaluation)
            if "accuracy" not in test.metrics:
                raise UserError(
                    "the study compares accuracies; give --accuracy-reward or --accuracy-threshold, and another --out"
                )
            progress, _ = read_progress(max(checkpoints(path).items())[1])
            test.metrics.update(progress.spent())
            with writing(path):
                write_json(file, asdict(test))
    with writing(path):
        shutil.rmtree(path / "checkpoints")  # most of a run's size; its adapters and logs stay


def read_result(out: Path, trial: Trial) -> Result:
    tests = [Evaluation(**read_json(file)) for file in _files(out, trial)]
    # A method that does not revise has one answer, which is both its first and its last.
    points = [{"attempt_accuracy": t.metrics["accuracy"]} | t.metrics | read_transcripts(t.samples) for t in tests]
    return Result(read_log(out / trial.name, "metrics"), points)


def read_transcripts(samples: Sequence[Line]) -> dict[str, float]:
    """The share of revisions that repeat their attempt, and how much feedback varies."""
    by_id = {line["id"]: line for line in samples}
    feedbacks, revisions = ([line for line in samples if line["role"] == role] for role in ("feedback", "revision"))
    if not revisions:
        return {}
    return {
        "repeated": fmean(r["reply"] == by_id[by_id[r["parent"]]["parent"]]["reply"] for r in revisions),
        "different_feedbacks": len({line["reply"] for line in feedbacks}),
    }


def _files(out: Path, trial: Trial) -> list[Path]:
    names = [*(f"test-{leg.token_budget}.json" for leg in trial.legs[:-1]), "test.json"]
    return [out / trial.name / name for name in names]
