"""The counts that bench/counts.json records for each model, which no change may make worse unnoticed."""

import json
from pathlib import Path

from bench.architectures import architecture, model_config
from bench.ledger.ledger import ledger

RECORDED = Path(__file__).parent.parent / "counts.json"
DEFAULT_MODEL = "gemma-2b"  # the schedule hardly depends on the model, so only this one's is recorded
AT_MOST = (
    "decode_passes",
    "prefills",
    "launches",
    "launches_per_layer",
    "bytes",
    "flops",
    "blocking_copies",
    "host_reads",
    "peak_bytes",
)
AT_LEAST = ("attention_programs_at_batch_8",)

Figures = dict[str, dict[str, int]]  # by pass and count


def current(model: str) -> Figures:
    config = model_config(model)
    passes = ledger(config, architecture(config), peer=False, step=model == DEFAULT_MODEL)
    passes |= passes.pop("step", {})
    del passes["assumed_rates"]
    return {name: {key: own[key] for key in AT_MOST + AT_LEAST if key in own} for name, own in passes.items()}


def recorded() -> dict[str, Figures]:
    return json.loads(RECORDED.read_bytes())


def record(model: str, figures: Figures) -> None:
    RECORDED.write_text(json.dumps(recorded() | {model: figures}, indent=2) + "\n", encoding="utf-8")


def regressions(figures: Figures, limits: Figures) -> list[str]:
    return [
        f"{name}, {key}: {value:,}, where {limits[name][key]:,} is recorded"
        for name, counts in figures.items()
        for key, value in counts.items()
        if (value < limits[name][key] if key in AT_LEAST else value > limits[name][key])
    ]
