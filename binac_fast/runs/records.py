"""The lines of metrics.jsonl and samples.jsonl."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # a report needs no torch
    from binac_fast.types import Completion

Line = dict[str, Any]
Columns = Mapping[str, Sequence[float | None]]  # None: not graded

MOST_DIAGNOSTIC_CHARACTERS = 8000
FROM_VERDICTS = re.compile(r"(accuracy|accuracy_interval|pass@\d+|^fixed|^broken)$")


def sample_lines(samples: Sequence["Completion"], step: int, split: str, prefix: str) -> list[Line]:
    """`prefix` makes the ids unique within the step and split."""
    ids = {id(sample): f"{prefix}{index}" for index, sample in enumerate(samples)}
    lines = []
    for sample in samples:
        grade = sample.grade
        line = {"step": step, "split": split, "role": sample.role, "adapter": sample.adapter}
        line |= {"messages": sample.messages, "reply": sample.text, "reward": grade.reward if grade else None}
        line |= {"id": ids[id(sample)], "parent": ids.get(id(sample.parent)), "tokens": len(sample.ids)}
        line["cut_off"] = sample.cut_off
        if sample.role == "feedback" and sample.ids and sample.adapter is None and sample.logp is None:
            line["sampled"] = False
        texts = {
            "prefill": sample.context.opening,
            "observation": sample.observation,
            "diagnostics": sample.diagnostics[:MOST_DIAGNOSTIC_CHARACTERS],
        }
        line |= {name: text for name, text in texts.items() if text}
        if grade:
            line |= {"correct": grade.correct, "parsed": grade.parsed}
            line |= {name: text for name in ("error", "no_verdict") if (text := getattr(grade, name))}
        lines.append(line)
    return lines


def reply_columns(lines: Sequence[Line]) -> Columns:
    """The length metrics of the graded replies, and separately those of the feedback."""
    graded = [line for line in lines if "correct" in line]
    feedback = [line for line in lines if line["role"] == "feedback"]
    return {
        "completions/mean_length": [line["tokens"] for line in graded],
        "completions/clipped_ratio": [line["cut_off"] for line in graded],
        "completions/unparsed_ratio": [not line["parsed"] for line in graded],
        "feedback/mean_length": [line["tokens"] for line in feedback],
        "feedback/clipped_ratio": [line["cut_off"] for line in feedback],
    }


def reply_counts(lines: Sequence[Line]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in lines:
        if "correct" in line:
            counts.update(replies=1, correct=int(bool(line["correct"])), cut_off=int(line["cut_off"]))
            counts.update(unparsed=int(not line["parsed"]), ungraded=int(line["reward"] is None))
            counts.update(failed=int(line["reward"] is None and "error" in line))
    return counts


def failures(lines: Sequence[Line]) -> str:
    """A phrase that says how many replies the grader failed on, and the commonest cause."""
    causes = Counter(line["error"] for line in lines if line["reward"] is None and "error" in line)
    ((commonest, _),) = causes.most_common(1)
    return f"grading failed for {causes.total()} of {reply_counts(lines)['replies']} replies ({commonest})"


def coverage(line: Line) -> str:
    """A phrase that says what an evaluation's score leaves out. It is empty if nothing is left out."""
    parts, graded = [], line.get("graded")
    if graded is None and line.get("ungraded"):  # an earlier version logged only this share
        parts.append(f"{line['ungraded']:.0%} of the replies were not graded")
    if graded is not None and graded < line["answers"]:
        parts.append(f"on {graded:,} of {line['answers']:,} answers ({line['answers'] - graded:,} were not graded)")
    if too_long := line.get("too_long"):
        parts.append(f"{too_long:,} of {line['problems'] + too_long:,} problems were too long")
    return "; ".join(parts)


def without_accuracy(line: Line) -> Line:
    return {name: value for name, value in line.items() if not FROM_VERDICTS.search(name)}


def comparable(evaluations: Sequence[Line]) -> list[Line]:
    """The evaluations, without the accuracies that were counted by another rule than the last one's.

    The rule can change, as a reward may give only 0 and 1 at first, and other values later.
    """
    rules = [line.get("threshold", 1) if "accuracy" in line else None for line in evaluations]
    return [line if rules[index] == rules[-1] else without_accuracy(line) for index, line in enumerate(evaluations)]


def merged(tables: Iterable[Columns]) -> dict[str, list[float | None]]:
    columns: dict[str, list[float | None]] = {}
    for table in tables:
        for name, values in table.items():
            columns.setdefault(name, []).extend(values)
    return columns


def means(columns: Columns) -> Line:
    return {name: _mean(known(values)) for name, values in columns.items() if values}


def known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _mean(values: Sequence[float]) -> float | None:
    """JSON has no NaN, so a mean that is not finite is null."""
    return mean if values and math.isfinite(mean := sum(values) / len(values)) else None


def total(counters: Iterable[Mapping[str, Any]]) -> Counter[str]:
    result: Counter[str] = Counter()
    for counter in counters:
        result.update(counter)  # unlike +, this keeps negative sums
    return result


def metric_name(adapter: str, name: str) -> str:
    """The actor's metrics have TRL's names, and another adapter's have its name in front."""
    return name if adapter == "actor" else f"{adapter}/{name}"
