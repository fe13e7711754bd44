"""One training step: roll out its problems, turn the trees into updates, and apply those."""

import math
from collections.abc import Callable, Mapping

from binac_fast.engine.request import Sampler
from binac_fast.engine.sums import Sums
from binac_fast.errors import UserError
from binac_fast.model.lora import Adapter
from binac_fast.runs.state import Progress
from binac_fast.trainer.assembly import Assembly
from binac_fast.trainer.lookahead import Lookahead
from binac_fast.trainer.optimizer import Optimizer
from binac_fast.trainer.step_metrics import Applied, Step, StepMeter
from binac_fast.types import Update

MOST_BAD_UPDATES = 3


def run_step(
    assembly: Assembly,
    optimizers: Mapping[str, Optimizer],
    ahead: Lookahead,
    progress: Progress,
    before_update: Callable[[], None] | None = None,
) -> Step:
    """Make the next step, and advance `progress`. Every rank calls this, and gets the same result.

    `before_update` is called before any weight changes, so that the caller can finish copying the last step's.
    """
    method, meter = assembly.method, StepMeter(assembly)

    # Roll out. The method may ask for more problems once it has seen the trees.
    rollouts = ahead.start_step(progress)
    while count := method.further_problems(rollouts.run(), rollouts.ctx):
        rollouts.add(ahead.draw_further(count))

    # Turn the trees into updates.
    updates = rollouts.conclude(method.updates)
    report = rollouts.report()
    meter.end_rollouts()

    # Apply them.
    if before_update:
        before_update()
    ahead.remember_weights()
    applied = [
        apply_update(update, assembly, optimizers[update.adapter], rollouts.weights[update.adapter], progress)
        for update in updates
    ]
    rollouts.retire_weights()
    meter.stop()

    progress.step += 1
    progress.drawn += rollouts.problems
    progress.reserved = ahead.reserved
    progress.generated_tokens += report.counts.generated
    if progress.critic_endpoint_tokens is not None:
        progress.critic_endpoint_tokens += report.counts.critic_endpoint
    progress.read_rewards |= report.counts.reward_notes > 0
    progress.seconds += meter.seconds
    progress.processor_seconds += meter.processor_seconds
    return meter.result(report, applied, progress, ahead.staleness(progress.step))


def apply_update(
    update: Update, assembly: Assembly, optimizer: Optimizer, sampled_by: Adapter, progress: Progress
) -> Applied:
    """Compute the update's gradient on all ranks, and take an optimiser step if there is one and it is finite."""
    engine, name, step = assembly.engine, update.adapter, progress.planned_steps_done(assembly.config) + 1
    sums = sum(assembly.world.gather(engine.backward(update, sampled_by)), Sums())
    if not sums.has_gradient:
        return Applied(name, sums, optimizer.rate(step), None)
    _check_gap(sums, engine.sampler)

    norm = optimizer.apply(sums.normaliser, step)
    if math.isfinite(norm):
        progress.bad_updates = 0
        progress.updates[name] = progress.updates.get(name, 0) + (sums.advantaged > 0)
        if update.averages:
            follower, share = update.averages
            engine.adapters[follower].move_towards(optimizer.adapter, share)
    else:
        progress.bad_updates += 1
        if progress.bad_updates >= MOST_BAD_UPDATES:
            raise UserError(
                f"{MOST_BAD_UPDATES} gradients in a row were not finite, and none was applied; "
                "check the rewards' scale, lower --lr, or try --kernels torch"
            )
    return Applied(name, sums, optimizer.rate(step), norm)


def _check_gap(sums: Sums, sampler: Sampler) -> None:
    """The sampler and the trainer computed the same tokens under the same weights, so they must agree."""
    if sums.scaled_gap > sampler.gap_limit * sums.gap_tokens:
        raise UserError(
            f"the sampler's and the trainer's log-probs differ by {sums.gap / sums.gap_tokens:.3g} a token, "
            f"so the update was not applied; {sampler.gap_advice}"
        )
