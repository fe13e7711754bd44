"""One training step: problems in, rollout, updates, and the step's log lines out."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from binac_fast.engine.budgets import GIB, peak_memory
from binac_fast.engine.request import Sampler
from binac_fast.errors import UserError
from binac_fast.model.lora import Adapter
from binac_fast.runs.records import (
    Columns,
    Line,
    known,
    means,
    merged,
    metric_name,
    reply_columns,
    total,
    update_columns,
)
from binac_fast.runs.state import Progress
from binac_fast.trainer.assembly import Assembly
from binac_fast.trainer.lookahead import Lookahead
from binac_fast.trainer.optimizer import Optimizer
from binac_fast.types import Update

MOST_BAD_UPDATES = 3


@dataclass(frozen=True)
class Step:
    metrics: Line
    samples: list[Line]
    errors: Counter[str]  # the graders', by reason
    advantaged: bool  # some reply had an advantage


def run_step(assembly: Assembly, optimizers: Mapping[str, Optimizer], ahead: Lookahead, progress: Progress) -> Step:
    """Every rank calls this, and gets the same result. Advances `progress`."""
    config, world, engine, stream = assembly.config, assembly.world, assembly.engine, assembly.stream
    step, start, processor_start = progress.step + 1, time.perf_counter(), time.process_time()
    before = stream.spent.copy()
    rollouts = ahead.take(progress)
    updates = rollouts.conclude(assembly.method.updates)
    report = rollouts.report()
    rolled_out, prefilled = time.perf_counter(), engine.learner.prefilled

    for adapter in engine.adapters.values():
        if adapter.copied:
            adapter.copied.synchronize()
    ahead.before_update()
    applied = [
        apply_update(update, assembly, optimizers[update.adapter], rollouts.weights[update.adapter], progress)
        for update in updates
    ]
    for name, adapter in rollouts.weights.items():
        if adapter is not engine.adapters[name]:
            engine.sampler.retire(adapter)
    own = stream.spent - before
    spent = total(world.gather(own + Counter(prefilled=engine.learner.prefilled - prefilled)))
    progress.processor_seconds += sum(world.gather(time.process_time() - processor_start))
    end = time.perf_counter()

    samples, counts, errors = report.samples, report.counts, report.errors
    sums, local = total(update_sums for _, update_sums in applied), not config.rollout_server
    progress.step, progress.drawn, progress.reserved = step, progress.drawn + rollouts.problems, ahead.reserved
    progress.generated_tokens += counts["generated"]
    progress.seconds += end - start
    metrics: Line = {"step": step, "step_time": end - start, "reward": None}
    scores = known(report.metrics.get("reward", []))
    metrics["reward_std"] = statistics.stdev(scores) if len(scores) > 1 else None
    metrics |= means(merged([report.metrics, reply_columns(samples), *(columns for columns, _ in applied)]))
    metrics |= {
        "grader_errors": errors.total(),
        "shortened": counts["shortened"],
        **progress.spent(),
        "staleness": ahead.staleness(step),
        "decode_passes": spent["passes"] if local else None,
        "live_rows": spent["rows"] / spent["passes"] if spent["passes"] else None,
        "peak_memory": max(world.gather(peak_memory(engine.decoder.runtime.device))) / GIB,
        "time/sample": rolled_out - start - own["waited"],
        "time/reward": own["waited"],
        "time/update": end - rolled_out,
        "tokens/context": counts["context"],
        "tokens/context_computed": counts["prefilled"] if local else None,
        "tokens/update": sums["unpacked_tokens"],
        "tokens/update_computed": sums["live_tokens"] + spent["prefilled"],
    }
    users = means(report.reward_metrics)
    if taken := users.keys() & metrics.keys():
        raise UserError(f"a reward gave log_metric the name {min(taken)!r}, which metrics.jsonl has already")
    return Step(metrics | users, samples, errors, advantaged=sums["advantaged"] > 0)


def apply_update(
    update: Update, assembly: Assembly, optimizer: Optimizer, sampled_by: Adapter, progress: Progress
) -> tuple[Columns, Counter[str]]:
    engine, name, step = assembly.engine, update.adapter, progress.planned_steps_done(assembly.config) + 1
    sums = total(assembly.world.gather({**engine.backward(update, sampled_by), "normaliser": update.normaliser}))
    columns = dict(update_columns(name, sums, sums["normaliser"], with_kl=update.objective.beta > 0))
    columns[metric_name(name, "learning_rate")] = [optimizer.rate(step)]
    if not sums["examples"] and not sums["distilled"]:
        return columns, sums
    _check_gap(sums, engine.sampler)

    norm = optimizer.apply(sums["normaliser"], step)
    columns[metric_name(name, "grad_norm")] = [norm]
    if not math.isfinite(norm):
        progress.bad_updates += 1
        if progress.bad_updates >= MOST_BAD_UPDATES:
            raise UserError(
                f"{MOST_BAD_UPDATES} gradients in a row were not finite, and none was applied; "
                "check the rewards' scale, lower --lr, or try --kernels torch"
            )
        return columns, sums
    progress.bad_updates = 0
    progress.updates[name] = progress.updates.get(name, 0) + (sums["advantaged"] > 0)
    if update.averages:
        engine.adapters[update.averages[0]].move_towards(optimizer.adapter, update.averages[1])
    return columns, sums


def _check_gap(sums: Counter[str], sampler: Sampler) -> None:
    """The sampler and the trainer computed the same tokens under the same weights, so they must agree."""
    if sums["scaled_gap"] > sampler.gap_limit * sums["gap_tokens"]:
        raise UserError(
            f"the sampler's and the trainer's log-probs differ by {sums['gap'] / sums['gap_tokens']:.3g} a token, "
            f"so the update was not applied; {sampler.gap_advice}"
        )
