"""Measuring a training step, and making its line of metrics.jsonl."""

import statistics
import time
from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

from binac_fast.engine.budgets import GIB, peak_memory
from binac_fast.engine.sums import Sums
from binac_fast.errors import UserError
from binac_fast.rollout.tallies import Spent
from binac_fast.runs.records import Columns, Line, known, means, merged, metric_name, reply_columns
from binac_fast.runs.state import Progress
from binac_fast.trainer.assembly import Assembly
from binac_fast.trainer.rollouts import Report


@dataclass(frozen=True)
class Step:
    """What a step leaves to be logged."""

    metrics: Line
    samples: list[Line]
    errors: Counter[str]  # how often the graders failed, by reason
    advantaged: bool  # whether some reply had an advantage


class Applied(NamedTuple):
    """The outcome of one update, over all ranks."""

    adapter: str
    sums: Sums
    learning_rate: float
    grad_norm: float | None  # before clipping. None if there was nothing to train on

    def columns(self) -> Columns:
        values = self.sums.metrics() | {"learning_rate": self.learning_rate}
        if self.grad_norm is not None:
            values["grad_norm"] = self.grad_norm
        return {metric_name(self.adapter, name): [value] for name, value in values.items()}


class StepMeter:
    """Measures one step from the moment when it is made. Every rank calls `end_rollouts`, `stop` and `result`."""

    def __init__(self, assembly: Assembly) -> None:
        self._engine, self._stream, self._world = assembly.engine, assembly.stream, assembly.world
        self._samples_here = not assembly.config.rollout_server
        self._start, self._processor_start = time.perf_counter(), time.process_time()
        self._spent_before = copy(self._stream.spent)

    def end_rollouts(self) -> None:
        self._rollout_seconds = time.perf_counter() - self._start
        self._prefilled_before = self._engine.prefilled

    def stop(self) -> None:
        """Set `seconds`, which this rank took, and `processor_seconds`, which all ranks took together."""
        own, prefilled = self._stream.spent - self._spent_before, self._engine.prefilled - self._prefilled_before
        measured = own, prefilled, time.process_time() - self._processor_start
        spent, prefilled_tokens, processor_seconds = zip(*self._world.gather(measured), strict=True)
        self._waited, self._spent, self._update_prefilled = own.waited, sum(spent, Spent()), sum(prefilled_tokens)
        self.seconds, self.processor_seconds = time.perf_counter() - self._start, sum(processor_seconds)

    def result(self, report: Report, applied: Sequence[Applied], progress: Progress, staleness: int) -> Step:
        """Return the step's log lines. `progress` must already count the step."""
        counts, spent, sums = report.counts, self._spent, sum((update.sums for update in applied), Sums())
        scores = known(report.metrics.get("reward", []))
        metrics: Line = {"step": progress.step, "step_time": self.seconds, "reward": None}
        metrics["reward_std"] = statistics.stdev(scores) if len(scores) > 1 else None
        tables = report.metrics, reply_columns(report.samples), *(update.columns() for update in applied)
        metrics |= means(merged(tables))
        metrics |= {
            "grader_errors": report.errors.total(),
            "shortened": counts.shortened,
            **progress.spent(),
            "staleness": staleness,
            "decode_passes": spent.passes if self._samples_here else None,
            "live_rows": spent.rows / spent.passes if spent.passes else None,
            "peak_memory": max(self._world.gather(peak_memory(self._engine.device))) / GIB,
            "time/sample": self._rollout_seconds - self._waited,
            "time/reward": self._waited,
            "time/update": self.seconds - self._rollout_seconds,
            "tokens/context": counts.context,
            "tokens/context_computed": counts.prefilled if self._samples_here else None,
            "tokens/update": sums.unpacked_tokens,
            "tokens/update_computed": sums.live_tokens + self._update_prefilled,
        }
        users = means(report.reward_metrics)
        if taken := users.keys() & metrics.keys():
            raise UserError(f"a reward gave log_metric the name {min(taken)!r}, which metrics.jsonl has already")
        return Step(metrics | users, report.samples, report.errors, advantaged=sums.advantaged > 0)
