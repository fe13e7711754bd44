"""Held-out accuracy with its confidence interval, and pass@k."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from binac_fast.runs.records import Line, failures, known, means, merged, reply_counts, total, without_accuracy
from binac_fast.trainer.assembly import Assembly
from binac_fast.trainer.rollouts import Rollouts

Z = statistics.NormalDist().inv_cdf(0.975)
MOST_FAILED = 0.5  # if the grader fails on a larger share, the other answers do not stand for the set


@dataclass(frozen=True)
class Evaluation:
    metrics: Line  # a line of eval.jsonl
    samples: list[Line]
    errors: dict[str, int]  # the graders', by reason

    @property
    def unscored(self) -> str:
        """Why too few answers were graded for a score. Empty if there is one."""
        for lines in ([line for line in self.samples if line["role"] == "revision"], self.samples):
            counts = reply_counts(lines)  # a critic that fails leaves only the revisions without a grade
            if counts["failed"] > MOST_FAILED * counts["replies"]:
                return failures(self.samples)
        return "no reward function gave a number for any answer" if counts["ungraded"] == counts["replies"] else ""


def evaluate(assembly: Assembly, step: int, on_chunk: Callable[[float], None] = lambda _: None) -> Evaluation:
    """Every rank calls this, and gets the whole result. `on_chunk` is told the share that is done."""
    config, world, problems = assembly.config, assembly.world, assembly.task.test
    n = config.eval_samples
    chunks = math.ceil(len(problems) / max(2, 4 * assembly.budgets.decode_rows * world.size // n))
    results = []
    for index in range(chunks):
        on_chunk(index / chunks)
        start, end = (len(problems) * edge // chunks for edge in (index, index + 1))
        chunk = [problem for problem in problems[start:end] for _ in range(n)]
        rollouts = Rollouts(assembly, chunk, "eval", step, part=index, first=start * n)
        measured = rollouts.conclude(assembly.method.evaluation)
        rollouts.ctx.metrics |= measured
        results.append(rollouts.report(f"{index}."))
    columns, errors = merged(report.metrics for report in results), total(report.errors for report in results)
    samples = list(chain.from_iterable(report.samples for report in results))

    if settle_verdicts(assembly, samples):
        columns = without_accuracy(columns)
    scores = columns.get("accuracy", columns.get("reward"))
    sizes = {"problems": len(problems), "too_long": assembly.task.too_long, "answers": n * len(problems)}
    sizes |= {} if scores is None else {"graded": len(known(scores))}
    result = Evaluation({"step": step, **sizes}, samples, dict(errors))
    metrics, counts = result.metrics, reply_counts(samples)
    if result.unscored:
        columns = {name: [None] for name in ("reward", *columns)}
    metrics |= means(columns)
    for name, values in columns.items():
        if name.endswith("accuracy") and len(values) == n * len(problems) and known(values):
            metrics |= _by_problem(name, [known(values[start : start + n]) for start in range(0, len(values), n)], n)
    metrics |= {name: counts[name] / max(counts["replies"], 1) for name in ("cut_off", "unparsed", "ungraded")}
    metrics["grader_errors"] = errors.total()
    if config.accuracy_threshold not in (None, 1):  # a resume may change it, and accuracies then do not compare
        metrics["threshold"] = config.accuracy_threshold
    return result


def settle_verdicts(assembly: Assembly, samples: Sequence[Line]) -> bool:
    """Note the reward functions that gave a number other than 0 or 1, and return whether that ended the accuracy.

    A reward of 1 means a right reply only as long as its function gives nothing but 0 and 1. `samples` must be all
    ranks' lines of a step or an evaluation. Their `correct` fields are cleared if the run has no accuracy.
    """
    rewards = assembly.grading.rewards
    had_accuracy, found = rewards.has_accuracy, {line.pop("no_verdict") for line in samples if "no_verdict" in line}
    rewards.note_no_verdicts(found)
    for line in samples:
        if "correct" in line and not rewards.has_accuracy:
            line["correct"] = None
    return had_accuracy and not rewards.has_accuracy


def _by_problem(name: str, verdicts: Sequence[Sequence[float]], n: int) -> Line:
    """Return an accuracy, its interval and pass@k. `verdicts` holds those of each problem's n answers that have one."""
    shares = [statistics.fmean(graded) for graded in verdicts if graded]
    figures: Line = {name: statistics.fmean(shares), f"{name}_interval": interval(shares, n)}
    if n > 1 and name in ("accuracy", "attempt_accuracy"):
        for k in sorted({*(2**e for e in range(n.bit_length())), n}):
            chances = [pass_at(k, len(graded), [round(sum(graded))]) for graded in verdicts if len(graded) >= k]
            figures[f"{name.removesuffix('accuracy')}pass@{k}"] = statistics.fmean(chances) if chances else None
    return figures


def interval(shares: Sequence[float], samples: int) -> tuple[float, float]:
    """Wilson's 95% interval for the mean of the problems' shares right.

    A problem's samples are not independent, so they count as the sample size that has the variance seen.
    """
    p, variance = statistics.fmean(shares), statistics.pvariance(shares)
    size = len(shares) * (min(p * (1 - p) / variance, samples) if variance else 1)
    centre, spread = p + Z**2 / (2 * size), Z * math.sqrt(p * (1 - p) / size + (Z / (2 * size)) ** 2)
    return max(0.0, (centre - spread) / (1 + Z**2 / size)), min(1.0, (centre + spread) / (1 + Z**2 / size))


def pass_at(k: int, samples: int, right: Sequence[int]) -> float:
    """The chance that k of a problem's samples, drawn without replacement, hold a right one."""
    return statistics.fmean(1 - math.comb(samples - count, k) / math.comb(samples, k) for count in right)
