"""An estimate of a whole Bi-NAC step: the real scheduler's passes on ragged replies, each at the ledger's price."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from bench.inputs import random_prompts
from bench.ledger.counts import Rates
from bench.ledger.device import meta_device
from bench.ledger.model import meta_passes
from bench.ledger.passes import Passes, Sizes
from bench.ragged import RaggedReplies
from bench.stubbed import Trace, stubbed_binac
from bench.workloads import Trees
from binac_fast.engine.budgets import GIB, Budgets, plan_budgets
from binac_fast.model.families import ModelSpec
from binac_fast.model.runtime import Runtime

STALENESS = (0, 1)
FREE = 72 * GIB  # beside the weights
WARM_UP = 1  # the first step has no earlier one to run beside
PARTS = ("decode", "prefill", "score", "update")


def whole_step(spec: ModelSpec, trees: Trees, rates: Rates, steps: int = 16) -> dict[str, dict[str, Any]]:
    """The mean over some steps, by staleness. It leaves out the host, the graders, AdamW and drafts."""
    longest = 2 * (trees.prompt + trees.attempt + trees.feedback + trees.revision)
    budgets = plan_budgets(spec, Runtime(torch.device("cuda"), torch.bfloat16), FREE, longest)
    result = {}
    for staleness in STALENESS:
        trace, generated = schedule(trees, budgets, staleness, steps)
        seconds = {part: total / steps for part, total in _price(spec, trees, trace, rates, 2 + 2 * staleness).items()}
        passes = max(trace.passes.total(), 1)  # very short replies may all have ended beside the warm-up
        result[f"staleness {staleness}"] = {
            "decode_passes": round(trace.passes.total() / steps),
            "live_rows": generated / passes,
            "padded_rows": sum(rows * count for rows, count in trace.passes.items()) / passes,
            "prefills": round(len(trace.tokens["prefill"]) / steps),
            "estimated_seconds": sum(seconds.values()),
            "estimated_parts": seconds,
        }
    return result


def schedule(trees: Trees, budgets: Budgets, staleness: int, steps: int) -> tuple[Trace, int]:
    """What the device was asked for in so many steps, and how many tokens they sampled."""
    prompts = random_prompts(trees.count * (WARM_UP + steps + staleness), trees.prompt)
    settings = {name: getattr(budgets, name) for name in ("cache_tokens", "micro_batch_tokens", "decode_rows")}
    with stubbed_binac(trees, prompts, range(3, 300), max_staleness=staleness, **settings) as (ours, trace):
        RaggedReplies(ours)
        for _ in range(WARM_UP):
            ours.step()
        trace.clear()
        return trace, sum(line["tokens"] for _ in range(steps) for line in ours.step().samples)


def _price(spec: ModelSpec, trees: Trees, trace: Trace, rates: Rates, adapters: int) -> dict[str, float]:
    """A decode pass costs what a full batch of its size does. The others lie on a line through two counted sizes."""
    with meta_device() as device:

        @cache
        def passes(count: int) -> Passes:
            sizes = Sizes(replace(trees, count=count, revision=trees.revision // 2))
            return meta_passes(spec, sizes, adapters=adapters)

        def on_a_line(part: str, tokens_a_tree: int) -> float:
            few, many = (seconds(getattr(passes(count), part)()) for count in (1, 32))
            slope = (many - few) / (31 * tokens_a_tree)
            return sum(few + slope * max(tokens - tokens_a_tree, 0) for tokens in trace.tokens[part])

        def seconds(call: Callable[[], object]) -> float:
            return device.count(call).estimate(rates)

        decode = sum(count * seconds(passes(32).decode(rows).step) for rows, count in trace.passes.items())
        rows = passes(1).sizes.update_tokens
        return {"decode": decode} | {
            part: on_a_line(part, trees.prompt if part == "prefill" else rows) for part in PARTS[1:]
        }
