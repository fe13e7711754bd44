"""One training step: problems in, rollout, updates, and the step's log lines out."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

from binac_fast.trainer.assembly import Assembly
from binac_fast.tasks import draw
from binac_fast.errors import UserError
from binac_fast.types import Update
from binac_fast.trainer.optimizer import Optimizer
from binac_fast.engine.request import Sampler
from binac_fast.runs.checkpoint import Progress
from binac_fast.runs.records import (
    Columns,
    Line,
    known,
    means,
    merged,
    metric_name,
    reply_columns,
    sample_lines,
    total,
    update_columns,
)

MOST_BAD_UPDATES = 3


@dataclass(frozen=True)
class Step:
    metrics: Line
    samples: list[Line]
    errors: Counter[str]  # the graders', by reason
    advantaged: bool  # some reply had an advantage


def run_step(assembly: Assembly, optimizers: Mapping[str, Optimizer], progress: Progress) -> Step:
    """Every rank calls this, and gets the same result. Advances `progress`."""
    config, world, engine, assessor = assembly.config, assembly.world, assembly.engine, assembly.assessor
    step, start, processor_start = progress.step + 1, time.perf_counter(), time.process_time()
    assembly.begin(progress.step, stream=0)
    problems = draw(assembly.task.train, config.seed, progress.drawn, config.problems)
    rollout = assembly.method.collect(world.share(problems), step)
    assembly.require_judge()
    counts = engine.counts + Counter(prefilled=engine.prefill.computed)
    lines = sample_lines(rollout.samples, step, "train", f"{world.rank}.")
    gathered = world.gather((rollout.metrics, assessor.metrics, lines, counts, assessor.errors))
    rolled_out = time.perf_counter()

    engine.prefill.computed = 0
    applied = [apply_update(update, assembly, optimizers[update.adapter], progress) for update in rollout.updates]
    recomputed = sum(world.gather(engine.prefill.computed))
    progress.processor_seconds += sum(world.gather(time.process_time() - processor_start))
    end = time.perf_counter()

    tables, logged, line_lists, count_lists, error_lists = zip(*gathered, strict=True)
    samples, counts, errors = list(chain(*line_lists)), total(count_lists), total(error_lists)
    sums = total(update_sums for _, update_sums in applied)
    progress.step, progress.drawn = step, progress.drawn + len(problems)
    progress.generated_tokens += counts["generated"]
    progress.seconds += end - start
    metrics: Line = {"step": step, "step_time": end - start, "reward": None}
    scores = known(merged(tables).get("reward", []))
    metrics["reward_std"] = statistics.stdev(scores) if len(scores) > 1 else None
    metrics |= means(merged([*tables, reply_columns(samples), *(columns for columns, _ in applied)]))
    metrics |= {
        "grader_errors": errors.total(),
        "shortened": counts["shortened"],
        **progress.spent(),
        "time/sample": rolled_out - start - assessor.seconds,
        "time/reward": assessor.seconds,
        "time/update": end - rolled_out,
        "tokens/context": counts["context"],
        "tokens/context_computed": counts["prefilled"] if assembly.sampler.local else None,
        "tokens/update": sums["unpacked_tokens"],
        "tokens/update_computed": sums["live_tokens"] + recomputed,
    }
    users = means(merged(logged))
    if taken := users.keys() & metrics.keys():
        raise UserError(f"a reward gave log_metric the name {min(taken)!r}, which metrics.jsonl has already")
    return Step(metrics | users, samples, errors, advantaged=sums["advantaged"] > 0)


def apply_update(
    update: Update, assembly: Assembly, optimizer: Optimizer, progress: Progress
) -> tuple[Columns, Counter[str]]:
    engine, name, step = assembly.engine, update.adapter, progress.step + 1
    sums = total(assembly.world.gather({**engine.backward(update), "normaliser": update.normaliser}))
    columns = dict(update_columns(name, sums, sums["normaliser"], with_kl=update.objective.beta > 0))
    columns[metric_name(name, "learning_rate")] = [optimizer.rate(step)]
    if not sums["examples"]:
        return columns, sums
    _check_gap(sums, assembly.sampler)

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
        follower, share = engine.adapters[update.averages[0]], update.averages[1]
        follower.weights.lerp_(optimizer.adapter.weights, share)
        follower.refresh()
    return columns, sums


def _check_gap(sums: Counter[str], sampler: Sampler) -> None:
    """The sampler and the trainer computed the same tokens under the same weights, so they must agree."""
    if sums["scaled_gap"] > sampler.gap_limit * sums["gap_tokens"]:
        raise UserError(
            f"the sampler's and the trainer's log-probs differ by {sums['gap'] / sums['gap_tokens']:.3g} a token, "
            f"so the update was not applied; {sampler.gap_advice}"
        )
