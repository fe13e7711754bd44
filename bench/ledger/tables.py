"""A ledger as Markdown."""

from itertools import islice
from typing import Any

from bench.ledger.device import MULTIPROCESSORS
from bench.markdown import duration, markdown

PEER = "transformers + PEFT + Liger"
BOUND = "Lower bound"
LISTED_OPS = 20  # the costliest of a pass


def titles(ledger: dict[str, Any]) -> dict[str, str]:
    draft = ledger.get("draft")
    return {
        "decode": f"Decode pass, {ledger['decode']['rows']} rows",
        "truncated_decode": "Decode pass under top-p",
        **({"draft": f"Drafting pass, {draft['rows']} rows of {draft['span']}"} if draft else {}),
        "prefill": f"Prefill, {ledger['prefill']['tokens']:,} tokens",
        "update": f"Update, {ledger['update']['tokens']:,} tokens",
        "refresh": "Adapter refresh",
    }


def summary(ledger: dict[str, Any]) -> str:
    rows = []
    for name, title in titles(ledger).items():
        for side, counts in ((title, ledger[name]), ("the same in the peer", ledger.get("peer", {}).get(name))):
            if counts:
                floor = duration(counts["floor_seconds"]) if "floor_seconds" in counts else ""
                waits = f"{counts['blocking_copies']:,}", f"{counts['host_reads']:,}"
                peak = f"{counts['peak_bytes'] / 1e9:.2f}"
                rows.append([side, *_counts(counts), *waits, peak, duration(counts["estimated_seconds"]), floor])
    header = ["Pass", "Launches", "GB", "TFLOP", "Blocking copies", "Host reads", "Peak GB", BOUND, "Floor"]
    decode, rates = ledger["decode"], ledger["assumed_rates"]
    return (
        f"{markdown(header, rows)}\n\n{_steps(ledger['step']) if 'step' in ledger else ''}"
        f"The passes have {decode['adapter_slots']} adapter slots. A layer takes {decode['launches_per_layer']} "
        f"launches in decode.\nAt batch 8, decode attention has {decode['attention_programs_at_batch_8']} programs "
        f"for {MULTIPROCESSORS} SMs.\n"
        + (f"The peer is {PEER}. " if "peer" in ledger else "")
        + "No time here is measured.\nEach is a lower bound, for an H100 with "
        f"{rates['flops'] / 1e12:g} TFLOP/s, {rates['bytes'] / 1e12:g} TB/s and {rates['launch'] * 1e6:g} µs a launch."
    )


def models(recorded: dict[str, Any]) -> str:
    """A row for each model of bench/counts.json."""

    def row(name: str, passes: dict[str, Any]) -> list[str]:
        decode, update = passes["decode"], passes["update"]
        each = f"{decode['launches_per_layer']}"
        return [name, each, *_counts(decode)[:2], *_counts(update), f"{update['peak_bytes'] / 1e9:.1f}"]

    header = ["Model", "Launches a layer", "Decode: launches", "GB", "Update: launches", "GB", "TFLOP", "Peak GB"]
    return markdown(header, [row(*item) for item in recorded.items()])


def by_op(ledger: dict[str, Any]) -> str:
    def table(title: str, counts: dict[str, Any]) -> str:
        ops = dict(islice(counts["ops"].items(), LISTED_OPS))
        if rest := list(counts["ops"].values())[LISTED_OPS:]:
            ops["the rest"] = {key: sum(part[key] for part in rest) for key in rest[0]}
        rows = [[op, *_counts(part), duration(part["estimated_seconds"])] for op, part in ops.items()]
        return markdown([title, "Launches", "GB", "TFLOP", BOUND], rows)

    return "\n\n".join(table(title, ledger[name]) for name, title in titles(ledger).items())


def _steps(steps: dict[str, Any]) -> str:
    def row(name: str, step: dict[str, Any]) -> list[str]:
        counts = (f"{step[key]:,.0f}" for key in ("decode_passes", "live_rows", "padded_rows", "prefills"))
        return [name, *counts, *map(duration, [*step["estimated_parts"].values(), step["estimated_seconds"]])]

    header = ["Whole step", "Decode passes", "Live rows", "Padded rows", "Prefills"]
    parts = ["Decode", "Prefill", "Scoring", "Update", BOUND]
    return markdown(header + parts, [row(*item) for item in steps.items()]) + "\n\n"


def _counts(counts: dict[str, Any]) -> list[str]:
    return [f"{counts['launches']:,}", f"{counts['bytes'] / 1e9:,.2f}", f"{counts['flops'] / 1e12:.2f}"]
