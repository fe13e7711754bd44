"""Whole Bi-NAC steps whose replies have ragged lengths, with and without staleness. Both get the same lengths."""

from bench.inputs import prompts
from bench.ledger.counts import Rates
from bench.ledger.step import STALENESS, WARM_UP, whole_step
from bench.machine import bandwidth, gemm_rate
from bench.ours import Ours
from bench.ragged import RaggedReplies
from bench.sheet import OURS, Figure, Sheet
from bench.timing import in_new_process, now, release_memory
from bench.workloads import Workload
from binac_fast.model.loading import Pretrained
from binac_fast.problem import Messages


def measure(sheet: Sheet, model: str) -> None:
    work, steps = sheet.work, {}
    conversations = prompts(sheet, model, work.trees.count * (WARM_UP + work.ragged_steps + 1))[0]
    for staleness in STALENESS:
        steps[staleness] = _mean_step(sheet, model, conversations, staleness)
        release_memory(work)
    sheet.line("ragged.staleness", steps[1].value, steps[0])
    if work.table == "gpu":
        estimates = in_new_process(_estimates, work, model, Rates(gemm_rate(sheet), bandwidth(sheet)))
        for (staleness, step), seconds in zip(steps.items(), estimates, strict=True):
            sheet.line(f"ragged.{staleness}", step.value, sheet.enter(f"estimate, staleness {staleness}", seconds))


def _mean_step(sheet: Sheet, model: str, conversations: list[Messages], staleness: int) -> Figure:
    work, ours = sheet.work, Ours.binac(sheet.work, model, conversations, max_staleness=staleness)
    RaggedReplies(ours)
    for _ in range(WARM_UP):
        ours.step()
    start = now(work)
    passes = sum(ours.step().metrics["decode_passes"] for _ in range(work.ragged_steps))
    seconds = now(work) - start
    ours.assembly.close()
    sheet.note(f"staleness {staleness}: {passes / work.ragged_steps:,.0f} decode passes a step")
    return sheet.enter(f"{OURS}, staleness {staleness}, mean of {work.ragged_steps} steps", seconds / work.ragged_steps)


def _estimates(work: Workload, model: str, rates: Rates) -> list[float]:
    steps = whole_step(Pretrained(model).spec, work.trees, rates, work.ragged_steps)
    return [step["estimated_seconds"] for step in steps.values()]
