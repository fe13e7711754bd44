"""The findings as tables of plain text, with notes that say how each figure was obtained."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from binac_fast.comparison.findings import Finding, summary
from binac_fast.comparison.results import CLOCKS, ENDPOINT_TOKENS, TOKENS, Result
from binac_fast.config import flag
from binac_fast.runs.records import Line

SECONDS = {"wall": "seconds", "processor": "processor seconds"}
MARKS = {"interpolated": "†", "held": "‡"}
# Arms may differ in these settings, but a reader must be told, since they change what an accuracy means.
OF_THE_MEASURE = (
    *("model", "reward", "accuracy_reward", "accuracy_threshold"),
    *("max_new_tokens", "eval_samples", "eval_temperature", "eval_rounds"),
)


@dataclass(frozen=True)
class Table:
    title: str
    head: list[str]
    rows: list[list[str]]
    notes: list[str]


def tables(findings: Sequence[Finding]) -> list[Table]:
    """Return a table for each finding, but none of the runs' ends where that would repeat the one at equal tokens."""
    at_tokens = {finding.task: _values(finding) for finding in findings if finding.point == "equal tokens"}
    return [_table(f) for f in findings if f.point != "end" or _values(f) != at_tokens[f.task]]


def _values(finding: Finding) -> list[Line]:
    return [reading.values for readings in finding.readings for reading in readings.values()]


def _table(finding: Finding) -> Table:
    arms = finding.arms
    rows = [summary(finding, index) for index in range(len(arms))]
    revising = [row if arm.revises else {} for arm, row in zip(arms, rows, strict=True)]
    columns = [
        ("Arm", [arm.name for arm in arms]),
        ("Seeds", [str(row["seeds"]) for row in rows]),
        ("Untrained", [_number(row.get("untrained_accuracy"), ".3f") for row in rows]),
        ("Attempt", [_spread(row, "attempt_accuracy") for row in rows]),
        ("Difference", [_difference(row, "attempt_accuracy") for row in rows]),
        ("Revision", [_spread(row, "accuracy") for row in revising]),
        ("Difference", [_difference(row, "accuracy") for row in revising]),
        ("Tokens", [_number(row[TOKENS], ",.0f") for row in rows]),
        ("Endpoint tokens", [_number(row.get(ENDPOINT_TOKENS), ",.0f") for row in rows]),
        (SECONDS[finding.clock].capitalize(), [_seconds(row[CLOCKS[finding.clock]]) for row in rows]),
    ]
    head, cells = zip(*(column for column in columns if any(column[1])), strict=True)
    point = "each run's end" if finding.amount is None else f"{finding.point} ({_cost(finding, finding.amount)})"
    return Table(
        f"{finding.task}, at {point}", list(head), list(map(list, zip(*cells, strict=True))), [*_notes(finding, rows)]
    )


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form).replace("-", "−")


def _seconds(value: float) -> str:
    return _number(value, ",.0f" if value >= 10 else ".2f")


def _cost(finding: Finding, amount: float) -> str:
    return (
        f"{amount:,.0f} tokens" if finding.point == "equal tokens" else f"{_seconds(amount)} {SECONDS[finding.clock]}"
    )


def _spread(row: Line, name: str) -> str:
    if name not in row:
        return ""
    deviation = "" if row[f"{name}_std"] is None else f" ± {row[f'{name}_std']:.3f}"
    return f"{row[name]:.3f}{deviation}" + "".join(mark for kind, mark in MARKS.items() if row[kind])


def _difference(row: Line, name: str) -> str:
    mean, low, high = (_number(row.get(f"{name}_difference{part}"), "+z.3f") for part in ("", "_low", "_high"))
    return f"{mean} ({low} to {high})" if low else mean


def _missed_its_budget(run: Result) -> bool:
    return not run.stalled and run.reach(TOKENS) < (run.logs.settings.get("token_budget") or 0)


def _notes(finding: Finding, rows: Sequence[Line]) -> Iterator[str]:
    first, runs = finding.arms[0], [run for arm in finding.arms for run in arm.runs]
    evaluation, split = runs[0].logs.evaluations[-1], runs[0].logs.settings["eval_split"]
    yield f"Accuracy on {evaluation['problems']:,} {split} problems, as the mean ± the standard deviation over seeds."
    if len(rows) > 1:
        yield f"A difference is from {first.name}, paired by seed, with Student's 95% interval."
    if not first.revises and any(arm.revises for arm in finding.arms):
        yield "That arm gives one answer, so both the attempt and the revision are compared with it."
    if alone := [row["arm"] for row in rows if row["seeds"] == 1]:
        yield f"One seed gives no deviation and no interval ({', '.join(alone)})."
    for row in rows[1:]:
        if row["pairs"] < row["seeds"]:
            yield f"{row['arm']} shares {row['pairs']} of its {row['seeds']} seeds with {first.name}."
    if any(row["pairs"] == 0 or row["pairs"] == 1 < row["seeds"] for row in rows[1:]):
        yield "A difference needs one shared seed, and an interval two."
    if gap := max(reading.gap for readings in finding.readings for reading in readings.values()):
        yield f"† Interpolated, for at least one seed, between evaluations up to {_cost(finding, gap)} apart."
    if held := [f"{row['held']} of {row['seeds']} for {row['arm']}" for row in rows if row["held"]]:
        yield f"‡ Runs that ended earlier for want of any advantage keep their last accuracy ({', '.join(held)})."
    if short := [arm.name for arm in finding.arms if any(map(_missed_its_budget, arm.runs))]:
        yield f"--steps ended runs before their --token-budget ({', '.join(short)})."
    if any(ENDPOINT_TOKENS in row for row in rows):
        yield "Endpoint tokens are those of a critic behind an endpoint, and are not counted among the tokens."
    lasts = [run.logs.evaluations[-1] for run in runs]
    if ungraded := max(1 - line["graded"] / line["answers"] if "graded" in line else 0 for line in lasts):
        yield f"Up to {ungraded:.1%} of a run's last answers were not graded, and are left out."
    settings = [run.logs.settings for run in runs]
    if unequal := [flag(n) for n in OF_THE_MEASURE if len({repr(each[n]) for each in settings if n in each}) > 1]:
        yield f"The arms differ in {', '.join(unequal)}."
