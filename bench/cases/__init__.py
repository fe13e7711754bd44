"""The cases, quickest first. Each fills a sheet with its lines; `model()` gives the files that every side loads."""

from collections.abc import Callable

from bench.cases import (
    attention,
    drafts,
    forest,
    head,
    host,
    layer,
    passes,
    ragged,
    sampling,
    stalls,
    step,
    trl_update,
    update,
)
from bench.sheet import Sheet

CASES: dict[str, Callable[[Sheet, Callable[[], str]], None]] = {
    "forest": lambda sheet, _: forest.measure(sheet),
    "ledger": lambda sheet, model: passes.measure(sheet, model()),
    "layer": lambda sheet, model: layer.measure(sheet, model()),
    "head": lambda sheet, _: head.measure(sheet),
    "attention128": lambda sheet, _: attention.measure(sheet, heads=16, kv_heads=8, size=128),
    "attention256": lambda sheet, _: attention.measure(sheet, heads=8, kv_heads=1, size=256),
    "decode": lambda sheet, model: sampling.measure_decode(sheet, model()),
    "decode_135m": lambda sheet, model: sampling.measure_small_batches(sheet, model()),
    "decode_1700m": lambda sheet, model: sampling.measure_small_batches(sheet, sheet.work.larger_model or model()),
    "sampling": lambda sheet, model: sampling.measure(sheet, model()),
    "vllm": lambda sheet, model: sampling.measure_vllm(sheet, model()),
    "update": lambda sheet, model: update.measure(sheet, model()),
    "trl": lambda sheet, model: trl_update.measure(sheet, model()),
    "step": lambda sheet, model: step.measure(sheet, model()),
    "bfloat16": lambda sheet, model: step.measure_bfloat16(sheet, model()),
    "fastest": lambda sheet, model: step.measure_fastest(sheet, model()),
    "general": lambda sheet, model: step.measure_general(sheet, model()),
    "dropped": lambda sheet, model: step.measure_dropped(sheet, model()),
    "drafts": lambda sheet, model: drafts.measure(sheet, model()),
    "ragged": lambda sheet, model: ragged.measure(sheet, model()),
    "host": lambda sheet, model: host.measure(sheet, model()),
    "stalls": lambda sheet, _: stalls.measure(sheet),
    "memory": lambda sheet, model: step.measure_default_run(sheet, model()),
}
WHOLE_STEP = (
    "decode_1700m",
    "vllm",
    "trl",
    "step",
    "bfloat16",
    "fastest",
    "general",
    "dropped",
    "drafts",
    "ragged",
    "host",
    "stalls",
    "memory",
)
# These also enter our time in pytest-benchmark's own records.
ONE_HEADLINE = ("forest", "head", "attention128", "attention256", "decode", "sampling", "update")


def run_case(sheet: Sheet, model: Callable[[], str]) -> None:
    CASES[sheet.record.case](sheet, model)
    sheet.record.finished = True
    sheet.save()
