"""The findings as Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, stdev

from study.design import GRPO
from study.findings import Findings, lead
from study.trial import Result

VERDICTS = {1: ": **above**", 0: "", -1: ": **below**"}
SECTIONS = ("arms", "controls")


def sections(findings: Sequence[Findings]) -> dict[str, str]:
    differences = ["Revised − attempt", "− no feedback", "− another's feedback"]
    head = ["Task", "Arm", *differences, "Fixed", "Broken", "Repeated", "Different feedbacks"]
    return {
        "arms": "\n\n".join(map(accuracies, findings)),
        "controls": table(head, (row for found in findings for row in controls(found))),
    }


def accuracies(found: Findings) -> str:
    rows = [
        [
            name,
            f"{fmean(run.points[0]['accuracy'] for run in runs):.3f}",
            spread(column(runs, "attempt_accuracy")),
            spread(column(runs, "accuracy")) if _revises(runs) else "",
            ", ".join(f"{last:.3f}" for last in column(runs, "accuracy")) + VERDICTS[lead(runs, found.arms[GRPO])],
            f"{fmean(map(found.at_equal_time, runs)):.3f}",
            f"{fmean(column(runs, 'generated_tokens')):,.0f}",
            f"{fmean(column(runs, found.time)):,.0f}",
        ]
        for name, runs in found.arms.items()
    ]
    start = [f"{found.untrained.final[name]:.3f}" for name in ("attempt_accuracy", "accuracy")]
    head = [f"`{found.task}`", "Last answer, half way", "Attempt", "Revised", "Last answer, by seed"]
    return table(
        [*head, f"Attempt at {found.equal_time:,.0f} s", "Tokens", "Seconds"],
        [*rows, ["Untrained", "", *start, "", "", "0", "0"]],
    )


def controls(found: Findings) -> Iterator[list[str]]:
    def less(runs: Sequence[Result], name: str) -> str:
        return spread((r.final["accuracy"] - r.final[name] for r in runs), sign="+") if name in runs[0].final else ""

    for name, runs in found.arms.items():
        if _revises(runs):
            yield [
                f"`{found.task}`",
                name,
                *(less(runs, f"{other}_accuracy") for other in ("attempt", "no_feedback", "swapped_feedback")),
                *(f"{fmean(column(runs, share)):.0%}" for share in ("fixed", "broken", "repeated")),
                ", ".join(map(str, column(runs, "different_feedbacks"))),
            ]


def _revises(runs: Sequence[Result]) -> bool:
    return "repeated" in runs[0].final


def column(runs: Sequence[Result], name: str) -> list[float]:
    return [run.final[name] for run in runs]


def spread(values: Iterable[float], sign: str = "") -> str:
    """The mean, and the seeds' standard deviation."""
    numbers = list(values)
    return f"{fmean(numbers):{sign}.3f} ± {stdev(numbers):.3f}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (head, *rows))
    return "\n".join([first, "|---" * len(head) + "|", *rest])
