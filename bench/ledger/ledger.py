"""Count a model's passes, and put the counts in the form that `--json` prints."""

from dataclasses import asdict, replace
from typing import Any

import torch

from bench.floors import Work
from bench.ledger.counts import H100, Counts, Rates
from bench.ledger.device import meta_device
from bench.ledger.model import meta_passes
from bench.ledger.passes import ADAPTERS, Sizes
from bench.ledger.step import whole_step
from bench.workloads import GPU
from binac_fast.model.families import ModelSpec

SIZES = Sizes(GPU.trees)
SMALL_BATCH = 8
DRAFT_SPAN = 8  # tokens of a row that a drafting pass feeds
TOP_P = 0.95
PASSES = ("decode", "truncated_decode", "draft", "prefill", "update", "refresh")
DECODE_ATTENTION = "split_kernel"


def count_ours(spec: ModelSpec, sizes: Sizes, biased: bool = False) -> dict[str, Counts]:
    def first_layer(times: int) -> ModelSpec:
        return replace(spec, windows=spec.windows[:1] * times, ropes=spec.ropes[:1] * times)

    with meta_device() as device:
        whole, two, three = (meta_passes(s, sizes, biased=biased) for s in (spec, first_layer(2), first_layer(3)))
        return {
            "decode": device.count(whole.decode(sizes.decode_rows).step),
            "truncated_decode": device.count(whole.decode(sizes.decode_rows, top_p=TOP_P).step),
            "draft": device.count(whole.decode(SMALL_BATCH, DRAFT_SPAN).step),
            "prefill": device.count(whole.prefill()),
            "update": device.count(whole.update()),
            "refresh": device.count(whole.refresh()),
            "two layers": device.count(two.decode(sizes.decode_rows).step),
            "three layers": device.count(three.decode(sizes.decode_rows).step),
            "small batch": device.count(two.decode(SMALL_BATCH).step),
        }


def count_peer(config: Any, sizes: Sizes) -> dict[str, Counts]:
    from bench.ledger import peer  # its imports take seconds

    counts = {}
    for name, prepare in {"decode": peer.decode, "update": peer.update}.items():
        with meta_device() as device, prepare(config, sizes) as call:
            counts[name] = device.count(call)
    return counts


def floors(spec: ModelSpec, sizes: Sizes, rates: Rates) -> dict[str, float]:
    """Seconds for the base model's GEMMs, or for reading its weights and the distinct KV once if that is longer."""
    work, trees, rows = Work(spec), sizes.trees, sizes.decode_rows
    turns = [(trees.prompt, 8), (trees.attempt, 4), (trees.feedback, 2), (trees.revision // 2, 1)]  # and their sharers
    keys = 0
    for window in spec.windows:
        left = window or sizes.decode_length
        for length, sharers in reversed(turns):
            keys, left = keys + min(length, left) * rows // sharers, max(left - length, 0)
    kv_bytes = keys * work.kv_bytes(torch.bfloat16.itemsize) / spec.layers
    return {
        "decode": rates.roofline(work.weight_bytes + kv_bytes, work.reply_flops(rows)),
        "prefill": work.context_flops(trees.count * trees.prompt) / rates.flops,
        "update": 2 * work.reply_flops(sizes.update_tokens) / rates.flops,
    }


def ledger(
    config: Any, spec: ModelSpec, sizes: Sizes = SIZES, *, peer: bool = True, step: bool = True
) -> dict[str, Any]:
    counts = count_ours(spec, sizes, config.model_type == "qwen2" or getattr(config, "attention_bias", False))
    result = {name: _summary(counts[name]) for name in PASSES}
    for name, seconds in floors(spec, sizes, H100).items():
        result[name]["floor_seconds"] = seconds
    attention = next(launch for launch in counts["small batch"].launches if launch.op == DECODE_ATTENTION)
    result["decode"] |= {
        "rows": sizes.decode_rows,
        "adapter_slots": ADAPTERS,
        "launches_per_layer": len(counts["three layers"].launches) - len(counts["two layers"].launches),
        "attention_programs_at_batch_8": attention.programs,
    }
    result["draft"] |= {"rows": SMALL_BATCH, "span": DRAFT_SPAN}
    result["prefill"]["tokens"] = sizes.trees.count * sizes.trees.prompt
    result["update"]["tokens"] = sizes.update_tokens
    if step:
        result["step"] = whole_step(spec, sizes.trees, H100)
    if peer:
        result["peer"] = {name: _summary(each) for name, each in count_peer(config.get_text_config(), sizes).items()}
    return result | {"assumed_rates": asdict(H100)}


def _summary(counts: Counts) -> dict[str, Any]:
    def totals(part: Counts) -> dict[str, Any]:
        launches, estimate = len(part.launches), part.estimate(H100)
        return {"launches": launches, "bytes": part.bytes, "flops": part.flops, "estimated_seconds": estimate}

    costliest = sorted(counts.by_op().items(), key=lambda item: -item[1].estimate(H100))
    return totals(counts) | {
        "blocking_copies": counts.blocking_copies,
        "host_reads": counts.host_reads,
        "peak_bytes": counts.peak_bytes,
        "ops": {op: totals(part) for op, part in costliest},
    }
