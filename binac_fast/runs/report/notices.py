"""The warnings in a report's header, from the run's last checkpoint and its logs."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from binac_fast.errors import UserError
from binac_fast.runs.disk import tensor_names
from binac_fast.runs.records import Line
from binac_fast.runs.report.figures import Logs, finite
from binac_fast.runs.state import checkpoints, read_progress
from binac_fast.runs.verdict import verdict

OFTEN = 0.5  # a share of the replies from which on the report warns
SHARES = {
    "completions/clipped_ratio": "were cut off by --max-new-tokens",
    "completions/unparsed_ratio": "held no answer that the grader could find",
}


def warnings_of(run: Logs) -> list[str]:
    return [*_learning(run), *_incidents(run), *_replies(run.metrics)]


def _learning(run: Logs) -> list[str]:
    """Return the notes on learning that training prints as it ends."""
    if not (paths := list(checkpoints(run.folder).values())):
        return []
    try:
        progress, config = read_progress(paths[-1])
        moments = tensor_names(paths[-1] / "optimizer.safetensors")
    except UserError:  # a run that is still being written may just have removed it
        return ["The last checkpoint cannot be read."]
    trained = [name.removesuffix(".exp_avg") for name in moments if name.endswith(".exp_avg")]
    chosen = len(config.get("reward") or ()) < 2 or any("accuracy" in line for line in run.evaluations)
    return verdict(progress, config.get("patience", sys.maxsize), trained, chosen and not progress.no_verdicts).notes


def _incidents(run: Logs) -> Iterator[str]:
    for where, lines in (("training", run.metrics), ("evaluation", run.evaluations)):
        if failed := [line for line in lines if finite(line.get("grader_errors")) and line["grader_errors"]]:
            errors = sum(line["grader_errors"] for line in failed)
            yield f"{errors:,} grader errors in {where}, {_steps(failed)}."
    skipped = [line for line in run.metrics if any(k.endswith("grad_norm") and v is None for k, v in line.items())]
    if skipped:
        yield f"A gradient was not finite and was not applied, {_steps(skipped)}."
    for line in run.metrics:
        for file in line.get("edited", ()):
            yield f"{Path(file).name} was changed before step {line['step']}."


def _replies(metrics: Sequence[Line]) -> Iterator[str]:
    last = metrics[-max(len(metrics) // 10, 1) :]
    for name, what in SHARES.items():
        shares = [line[name] for line in last if finite(line.get(name))]
        if shares and (share := sum(shares) / len(shares)) >= OFTEN:
            yield f"From step {last[0]['step']} on, {share:.0%} of the replies {what}."


def _steps(lines: Sequence[Line]) -> str:
    first = lines[0]["step"]
    return f"at step {first}" if len(lines) == 1 else f"at {len(lines):,} steps from step {first} on"
