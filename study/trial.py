"""One run of the study, from its settings to the figures that are kept of it."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import binac_fast
from binac_fast.runs.files import read_json, write_json, writing
from binac_fast.runs.folder import read_log
from binac_fast.runs.records import Line
from binac_fast.trainer.evaluation import Evaluation
from study.design import Settings, Trial

RESULT = "test.json"  # the last evaluation with its transcripts; empty in tuning


@dataclass(frozen=True)
class Result:
    curve: list[Line]  # the lines of eval.jsonl
    final: Line  # the last evaluation, with what its transcripts show


def is_done(out: Path, trial: Trial) -> bool:
    return (out / trial.name / RESULT).exists()


def complete(out: Path, trial: Trial) -> None:
    """Continues from the run's last checkpoint. The result is written last, and marks the trial as done."""
    settings: Settings = {"keep_checkpoints": 1} | trial.settings
    run = binac_fast.train(out=out / trial.name, resume=True, quiet=True, **settings)
    test = Evaluation({}, [], {}) if trial.final is None else binac_fast.evaluate(run.path, quiet=True, **trial.final)
    with writing(run.path):
        write_json(run.path / RESULT, asdict(test))
        shutil.rmtree(run.path / "checkpoints")  # most of a run's size; its adapters and logs stay


def read_result(out: Path, trial: Trial) -> Result:
    curve, test = read_log(out / trial.name, "eval"), Evaluation(**read_json(out / trial.name / RESULT))
    return Result(curve, (curve[-1] if curve else {}) | test.metrics | read_transcripts(test.samples))


def read_transcripts(samples: Sequence[Line]) -> dict[str, float]:
    """Attempts that are well formed and wrong, revisions that repeat their attempt, and how much feedback varies."""
    by_id = {line["id"]: line for line in samples}
    attempts, feedbacks, revisions = (
        [line for line in samples if line["role"] == role] for role in ("attempt", "feedback", "revision")
    )
    if not revisions:
        return {}
    return {
        "wrong_in_substance": fmean(a["parsed"] and not a["cut_off"] and not a["correct"] for a in attempts),
        "repeated": fmean(r["reply"] == by_id[by_id[r["parent"]]["parent"]]["reply"] for r in revisions),
        "different_feedbacks": len({line["reply"] for line in feedbacks}),
    }
