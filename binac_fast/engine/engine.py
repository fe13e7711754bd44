"""One base model, its adapters, and one KV cache for sampling and training."""

from collections import Counter
from collections.abc import Mapping
from itertools import chain

import numpy as np

from binac_fast.engine.budgets import Budgets
from binac_fast.engine.kv_cache import PrefixCache
from binac_fast.engine.learner import Learner
from binac_fast.engine.prefill import Prefill
from binac_fast.engine.request import Sampler
from binac_fast.engine.scheduler import Scheduler
from binac_fast.model.chat import ChatFormat
from binac_fast.model.decoder import Decoder
from binac_fast.model.lora import Adapter, Scope
from binac_fast.types import Completion, Update

CHECKED_TOKENS = 128  # of an update's stale replies, which are scored again under the weights that sampled them


class Engine:
    def __init__(
        self,
        decoder: Decoder,
        chat: ChatFormat,
        adapters: Mapping[str, Adapter],
        scope: Scope,
        budgets: Budgets,
        sampler: Sampler | None = None,
        *,
        draft_tokens: int = 0,
        versions: int = 1,
    ) -> None:
        """`versions` of each adapter may be sampled from at one time."""
        self.decoder, self.chat, self.adapters, self.scope = decoder, chat, adapters, scope
        self.references: dict[str, Adapter] = {}  # what an adapter's KL term pulls towards, if not the base model
        for adapter in adapters.values():
            decoder.slots.reserve(adapter.rank, versions * len(adapters))
        self.cache = PrefixCache(decoder.backend, budgets.cache_tokens)
        self.prefill = Prefill(decoder, self.cache, 4 * budgets.micro_batch_tokens)  # it saves no activations
        self.sampler = sampler or Scheduler(self.prefill, chat, scope, budgets.decode_rows, draft_tokens)
        self.learner = Learner(self.prefill, scope, budgets.micro_batch_tokens, self.sampler.make_room)

    def backward(self, update: Update, sampled_by: Adapter | None = None) -> Counter[str]:
        """Set the adapter's gradient, and return the sums that the metrics need.

        The sums' `gap` compares the sampler's log-probs with the learner's under the same weights. If those are an
        older version, `sampled_by`, a few replies are scored again under it.
        """
        adapter = self.adapters[update.adapter]
        teacher = self.adapters[update.teacher] if update.teacher else None
        sums = self.learner.backward(update, adapter, self.references.get(update.adapter), teacher)
        if sampled_by is not None and sampled_by.label != adapter.label and sums["examples"]:
            stale = [e.completion for e in update.examples if e.completion.version == sampled_by.label]
            sums.update(self._gap(stale, sampled_by))
        return sums

    def _gap(self, completions: list[Completion], adapter: Adapter) -> dict[str, float]:
        lengths = np.cumsum([len(completion.ids) for completion in completions])
        checked = completions[: np.searchsorted(lengths, CHECKED_TOKENS) + 1]
        ours, theirs = self.learner.score(checked, adapter), [completion.logp or () for completion in checked]
        gaps = np.abs(np.subtract(list(chain(*ours)), list(chain(*theirs))))
        scales = np.repeat([min(completion.temperature, 1) for completion in checked], list(map(len, ours)))
        return {"gap": float(gaps.sum()), "scaled_gap": float(gaps @ scales), "gap_tokens": len(gaps)}
