"""What only the card can tell: which tiles are fastest, and up to how many rows a decode pass is cheap."""

import math
import time
from collections.abc import Callable
from functools import partial

import torch

from binac_fast.engine.batches import LEAST_GAIN
from binac_fast.engine.graphs import captured
from binac_fast.engine.self_check.inputs import Inputs, Workload
from binac_fast.engine.self_check.record import Record
from binac_fast.errors import UserError
from binac_fast.model.decoder import Decoder, Store
from binac_fast.model.runtime import Runtime
from binac_kernels.attention.checks import MAX_HEAD_SIZE
from binac_kernels.attention.tiles import backend_with, candidates

# The op of each kernel that has tiles to choose from. The first two also run without training.
KERNELS = {
    "decode": "decode_attention",
    "forward": "tree_attention",
    "dkv": "tree_attention",
    "dq": "tree_attention",
    "products": "linear",
}
BUDGET = 50  # seconds, after which no further candidate is begun. Nearly all of it goes into compiling
MARGIN = 0.98  # a candidate must take less than this share of the best time so far, so that noise changes nothing
REPLAYS, TRIALS = 5, 3
PASS_ROWS = 8, 16, 32, 64, 128, 256
PASS_LENGTH = 512

Launch = Callable[[str], object]  # takes the `backend`


def seconds(call: Callable[[], object]) -> float:
    """The device's time for a call. It is replayed from a CUDA graph, so that the host's does not count."""
    graph, best = captured(call)[0], math.inf
    for _ in range(TRIALS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(REPLAYS):
            graph.replay()
        end.record()
        end.synchronize()
        best = min(best, start.elapsed_time(end) / 1000 / REPLAYS)
    return best


@torch.no_grad()
def fastest_tiles(work: Workload, runtime: Runtime, record: Record) -> dict[str, int]:
    """Return each kernel's fastest tile. A tile that fails is skipped, and so is a kernel whose default tile fails."""
    if work.head_size > MAX_HEAD_SIZE:
        return {}
    deadline, inputs = time.monotonic() + BUDGET, Inputs(work, runtime)
    kernels = list(KERNELS)[: None if runtime.trains else 2]
    counts = {k: len(candidates(k, runtime.dtype, runtime.device, work.head_size)) for k in kernels}
    chosen, best = dict[str, int](), dict[str, float]()
    # Every kernel gets its turn before any gets another.
    for number, kernel in [(n, k) for n in range(max(counts.values())) for k in kernels if n < counts[k] > 1]:
        if time.monotonic() > deadline or (number and kernel not in best):
            continue
        backend = backend_with({kernel: number})
        try:
            with record.trying(KERNELS[kernel], backend):
                taken = seconds(partial(_launch(kernel, inputs), backend))
        except UserError:
            raise
        except Exception:  # most often, the tile needs more shared memory than the card has
            continue
        if taken < MARGIN * best.get(kernel, math.inf):
            chosen[kernel], best[kernel] = number, taken
    return chosen


@torch.no_grad()
def cheap_rows(decoder: Decoder) -> int:
    """Return the most rows at which a decode pass costs at most `LEAST_GAIN` times the smallest, so that drafts pay."""
    device, pools = decoder.runtime.device, decoder.kv_pools(PASS_LENGTH)

    def cost(rows: int) -> float:
        """Time a decode pass whose rows all read the same keys, as the rows of one draft do."""
        table = torch.arange(PASS_LENGTH, dtype=torch.int32).repeat(rows, 1)
        lengths = torch.full((rows,), PASS_LENGTH, dtype=torch.int32)
        table, lengths, plan = (x.to(device) for x in (table, lengths, decoder.plan_decode(table, lengths)))
        zeros, ones = torch.zeros_like(lengths), torch.ones(rows, device=device)
        fed = zeros.long(), lengths, zeros, Store(pools, zeros), table, lengths, plan
        return seconds(lambda: decoder.sample(decoder.decode(*fed), ones / 2, ones))

    cheapest, most = cost(PASS_ROWS[0]), PASS_ROWS[0]
    for rows in PASS_ROWS[1:]:
        if cost(rows) > LEAST_GAIN * cheapest:
            break
        most = rows
    return most


def _launch(kernel: str, inputs: Inputs) -> Launch:
    """Return a function that launches just this kernel, on inputs of an update's size."""
    from binac_kernels.attention import decode_triton, tree_triton
    from binac_kernels.layer.linear_triton import low_rank_backward

    work, shape = inputs.work, max(inputs.work.attentions, key=lambda shape: shape.window or math.inf)
    options = shape.scale, shape.softcap, shape.window
    if kernel == "decode":
        q, (keys, values), table, lengths, plan = inputs.decode(shape)
        return partial(decode_triton.decode, q, keys, values, table, lengths, plan, *options)
    if kernel == "products":
        splits = max((list(packing.outputs.values()) for packing in work.spec.layer_packings[0].values()), key=sum)
        grad, low = inputs.random(work.tokens, sum(splits)), inputs.random(work.tokens, len(splits) * work.rank)
        b = inputs.random(work.rank, sum(splits))
        return partial(low_rank_backward, grad, low, b, splits, 1.0, low.clone(), b.T.float().contiguous())
    q, k, v, layout, context = inputs.tree(shape, cached=True)
    if kernel == "forward":
        return partial(tree_triton.forward, q, k, v, context, layout, *options)
    lse = torch.full(q.shape[:2], math.log2(work.reply), device=q.device)  # the time does not depend on the values
    return partial(tree_triton.backward, q, q, lse, q, k, v, context, layout, *options)
