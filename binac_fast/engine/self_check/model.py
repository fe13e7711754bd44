"""The whole model on its real weights: the sampler, with its CUDA graph, and the forward pass.

Gradients are compared op by op, since through many bf16 layers rounding alone can change one by half.
"""

import warnings
from collections.abc import Iterator, Sequence
from itertools import chain, count

import numpy as np
import torch

from binac_fast.engine.decode import DecodeBatch
from binac_fast.engine.learner import Learner
from binac_fast.engine.prefill import Prefill
from binac_fast.engine.request import Request, gap_limit, run_all
from binac_fast.engine.scheduler import Scheduler
from binac_fast.engine.self_check.check import Check
from binac_fast.engine.state_cache import new_cache
from binac_fast.model.chat import Context
from binac_fast.model.decoder import Decoder
from binac_fast.model.lora import Adapter, Scope
from binac_fast.types import Completion, SamplingParams

REPLY_TOKENS = 12
DRAFT_TOKENS = 1
UPDATE_SIZES = 0.06 / 2.0 ** np.arange(4, -1, -1)  # of B's entries. Larger ones magnify rounding
ROUNDING_SPREAD = 3  # a gap within this factor of those before the update is rounding, however little the update moved


class _Endless:
    """Ends no reply, so that each runs to its token limit."""

    stop_ids: tuple[int, ...] = ()

    def stop_length(self, ids: Sequence[int], checked: int) -> None:
        return None


def compare_model(decoder: Decoder, reference: Decoder, contexts: Sequence[Context], scope: Scope) -> Iterator[Check]:
    contexts = [*contexts, *contexts]
    capacity = sum(len(context.ids) + REPLY_TOKENS for context in contexts)
    fast, plain = (
        Learner(
            Prefill(model, new_cache(model, capacity, rows=len(contexts)), capacity), scope, capacity, lambda _: None
        )
        for model in (decoder, reference)
    )
    sampler = Scheduler(fast.prefill, _Endless(), scope, len(contexts), DRAFT_TOKENS)
    rank, seeds, params = decoder.bank.rank, count(), SamplingParams(REPLY_TOKENS)
    adapter, limit = Adapter(decoder.spec, decoder.runtime, rank, alpha=6 * rank**0.5), gap_limit(decoder.runtime.dtype)

    def sample(params: SamplingParams = params) -> list[Completion]:
        requests = run_all(sampler, (Request(context, adapter, params, [next(seeds)]) for context in contexts))
        return [Completion([], request.context, request.ids, "", "", logp=request.logp) for request in requests]

    def gap(replies: list[Completion], rows: Sequence[Sequence[float] | None] | None = None) -> float:
        rows = rows or [reply.logp for reply in replies]
        ours, theirs = (list(chain(*filter(None, table))) for table in (rows, plain.score(replies, adapter)))
        return float(np.abs(np.subtract(ours, theirs)).mean())

    truncated = sample(SamplingParams(REPLY_TOKENS, top_k=50, top_p=0.95))
    yield (drafted := Check(f"log-probs with drafts and top-p, scope {scope}", gap(truncated), limit))
    sampler.batches.draft_tokens = 0
    before = sample()
    yield (undrafted := Check(f"sampler log-probs, scope {scope}", gap(before), limit))
    # B grows until a sampler that still ran the old weights would be well over the limit.
    for size in UPDATE_SIZES:
        adapter.randomise(size)
        if (moved := gap(before)) > 2 * limit:
            break
    after, rounding = sample(), ROUNDING_SPREAD * max(drafted.value, undrafted.value)
    yield Check(f"sampler log-probs after an update, scope {scope}", gap(after), min(limit, max(moved / 2, rounding)))
    yield Check(f"forward log-probs, scope {scope}", gap(after, fast.score(after, adapter)), limit)
    decoder.bank.release(adapter)


def waits_for_the_host(decoder: Decoder) -> bool:
    """Whether a decode pass syncs with the host, as a model's own code may.

    A capture would fail then, and a failed capture can leave torch's allocator unusable. So an eager pass is watched.
    """
    batch = DecodeBatch(decoder, new_cache(decoder, 1, 1), rows=2, width=1)
    batch.load([])
    batch.begin_round(np.zeros((0, batch.reach), np.float32))
    before = torch.cuda.get_sync_debug_mode()
    try:
        batch.step()  # a module may make its constants in its first pass
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        batch.step()
    except Exception as error:  # `compare_model` meets any other error again, and reports it
        return "synchronizing" in str(error)
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return False
