"""Count a model's passes, and put the counts in the form that `--json` prints."""

from dataclasses import asdict
from typing import Any

import torch

from bench.floors import Work
from bench.ledger.counts import H100, Counts, Rates
from bench.ledger.device import meta_device
from bench.ledger.model import meta_passes
from bench.ledger.passes import ADAPTERS, Sizes
from bench.ledger.step import whole_step
from bench.workloads import GPU
from binac_fast.model.architecture import Architecture
from binac_fast.model.families import ModelSpec

SIZES = Sizes(GPU.trees)
SMALL_BATCH = 8
DRAFT_SPAN = 8  # tokens of a row that a drafting pass feeds
TOP_P = 0.95
PASSES = ("decode", "truncated_decode", "draft", "prefill", "update", "refresh")
DECODE_ATTENTION = "split_kernel"


def count_ours(config: Any, spec: Architecture, sizes: Sizes) -> dict[str, Counts]:
    with meta_device() as device:
        passes = meta_passes(spec, sizes, config=config)
        counts = {
            "decode": device.count(passes.decode(sizes.decode_rows).step),
            "truncated_decode": device.count(passes.decode(sizes.decode_rows, top_p=TOP_P).step),
            "prefill": device.count(passes.prefill()),
            "update": device.count(passes.update()),
            "refresh": device.count(passes.refresh()),
            "small batch": device.count(passes.decode(SMALL_BATCH).step),
        }
        if not spec.recurrent:  # a model with recurrent layers does not draft
            counts["draft"] = device.count(passes.decode(SMALL_BATCH, DRAFT_SPAN).step)
        return counts


def launches_per_layer(config: Any, spec: Architecture, sizes: Sizes, decode: Counts) -> int:
    """Return what the costliest kind of packed layer adds to a decode pass, or the general decoder's average."""
    if not isinstance(spec, ModelSpec):
        return round(len(decode.launches) / len(spec.layer_packings))
    first = spec.attention_layers[0]
    with meta_device() as device:

        def launches(*layers: int) -> int:
            passes = meta_passes(spec.with_layers(*layers), sizes, config=config)
            return len(device.count(passes.decode(SMALL_BATCH).step).launches)

        return max(launches(first, layer) for layer in (first, *spec.recurrent_layers[:1])) - launches(first)


def count_peer(config: Any, sizes: Sizes) -> dict[str, Counts]:
    from bench.ledger import peer  # its imports take seconds

    counts = {}
    for name, prepare in {"decode": peer.decode, "update": peer.update}.items():
        with meta_device() as device, prepare(config, sizes) as call:
            counts[name] = device.count(call)
    return counts


def floors(spec: ModelSpec, sizes: Sizes, rates: Rates) -> dict[str, float]:
    """Seconds for the base model's GEMMs, or for moving its weights, distinct KV and states if that is longer."""
    work, trees, rows = Work(spec), sizes.trees, sizes.decode_rows
    turns = [(trees.prompt, 8), (trees.attempt, 4), (trees.feedback, 2), (trees.revision // 2, 1)]  # and their sharers
    keys = 0
    for shape in spec.attentions:
        left = shape.window or sizes.decode_length
        for length, sharers in reversed(turns):
            keys, left = keys + min(length, left) * rows // sharers, max(left - length, 0)
    kv_bytes = keys * work.kv_bytes(torch.bfloat16.itemsize) / len(spec.attentions)
    state_bytes = 2 * rows * sum(shape.state_bytes(torch.bfloat16) for shape in spec.recurrent)
    return {
        "decode": rates.roofline(work.weight_bytes + kv_bytes + state_bytes, work.reply_flops(rows)),
        "prefill": work.context_flops(trees.count * trees.prompt) / rates.flops,
        "update": 2 * work.reply_flops(sizes.update_tokens) / rates.flops,
    }


def ledger(
    config: Any, spec: Architecture, sizes: Sizes = SIZES, *, peer: bool = True, step: bool = True
) -> dict[str, Any]:
    """Only the packed decoder has floors, and only its models without recurrent layers have a whole step."""
    counts = count_ours(config, spec, sizes)
    result = {name: _summary(counts[name]) for name in PASSES if name in counts}
    for name, seconds in floors(spec, sizes, H100).items() if isinstance(spec, ModelSpec) else ():
        result[name]["floor_seconds"] = seconds
    programs = next((launch.programs for launch in counts["small batch"].launches if launch.op == DECODE_ATTENTION), 0)
    result["decode"] |= {
        "rows": sizes.decode_rows,
        "adapter_slots": ADAPTERS,
        "launches_per_layer": launches_per_layer(config, spec, sizes, counts["decode"]),
        "attention_programs_at_batch_8": programs,
    }
    if "draft" in result:
        result["draft"] |= {"rows": SMALL_BATCH, "span": DRAFT_SPAN}
    result["prefill"]["tokens"] = sizes.trees.count * sizes.trees.prompt
    result["update"]["tokens"] = sizes.update_tokens
    if step and isinstance(spec, ModelSpec) and not spec.recurrent:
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
