"""The policy that methods talk to: one base model, its adapters, and one KV cache for sampling and training."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from binac_fast.engine.budgets import Budgets
from binac_fast.errors import UserError
from binac_fast.types import Reply, Update
from binac_fast.engine.learner import Learner
from binac_fast.model.chat import ChatFormat
from binac_fast.model.decoder import Decoder
from binac_fast.model.lora import Adapter, Scope
from binac_fast.problem import Messages
from binac_fast.engine.kv_cache import PrefixCache
from binac_fast.engine.prefill import Prefill
from binac_fast.engine.request import Sampler
from binac_fast.engine.scheduler import LocalSampler


class Engine:
    def __init__(
        self,
        decoder: Decoder,
        chat: ChatFormat,
        adapters: Mapping[str, Adapter],
        scope: Scope,
        budgets: Budgets,
        sampler: Sampler | None = None,
    ) -> None:
        self.decoder, self.chat, self.adapters, self.scope = decoder, chat, adapters, scope
        self.references: dict[str, Adapter] = {}  # what an adapter's KL term pulls towards, if not the base model
        self.cache = PrefixCache(decoder.backend, budgets.cache_tokens)
        for adapter in adapters.values():
            decoder.slots.reserve(adapter.rank, len(adapters))
        self.prefill = Prefill(decoder, self.cache, 4 * budgets.micro_batch_tokens)  # it saves no activations
        self.learner = Learner(self.prefill, scope, budgets.micro_batch_tokens)
        self.sampler = sampler or LocalSampler(self.prefill, chat, scope, budgets.decode_rows)
        self.begin(0)

    def begin(self, *seed: int) -> None:
        """Start a step. What follows depends only on the seed and the weights, which makes a resumed run exact."""
        self.rng = np.random.default_rng(seed)
        self.counts: Counter[str] = Counter()
        self.cache.clear()
        self.prefill.computed = 0

    def sample(
        self, conversations: Sequence[Messages], adapter: str | None, max_tokens: int, temperature: float
    ) -> list[Reply]:
        keys = [repr(messages) for messages in conversations]
        encoded = {key: self.chat.encode(m) for key, m in dict(zip(keys, conversations, strict=True)).items()}
        contexts = [encoded[key] for key in keys]
        longest, limit = max((len(c.ids) for c in contexts), default=0) + max_tokens, self.decoder.spec.max_positions
        if longest > limit:
            raise UserError(f"a conversation may reach {longest} tokens, and the model has {limit} positions")
        acting = self._adapter(adapter)
        completions = self.sampler.sample(contexts, acting, max_tokens, temperature, self.rng)
        if not all(np.isfinite(completion.logp).all() for completion in completions):
            raise UserError("the model's output is not finite; lower --lr, or try --kernels torch")
        self.counts["generated"] += sum(len(completion.ids) for completion in completions)
        self.counts["context"] += sum(len(context.ids) - 1 for context in contexts)
        return [
            Reply(
                messages=messages,
                context=context,
                ids=completion.ids,
                text=self.chat.decode(completion.ids),
                adapter=adapter,
                temperature=temperature or 1.0,
                logp=completion.logp,
                cut_off=not completion.stopped,
                version=acting.label if acting else None,
            )
            for messages, context, completion in zip(conversations, contexts, completions, strict=True)
        ]

    def score(self, replies: Sequence[Reply], adapter: str | None) -> list[list[float]]:
        return self.learner.score(replies, self._adapter(adapter))

    def backward(self, update: Update) -> Counter[str]:
        return self.learner.backward(update, self.adapters[update.adapter], self.references.get(update.adapter))

    def move(self, reply: Reply, messages: Messages) -> Reply:
        return replace(reply, messages=messages, context=self.chat.encode(messages), logp=None, version=None)

    def write(self, messages: Messages, text: str, adapter: str) -> Reply:
        return Reply(messages, self.chat.encode(messages), self.chat.encode_reply(text), text, adapter)

    def length(self, text: str | Messages) -> int:
        return self.chat.length(text)

    def shorten(self, text: str, limit: int) -> str:
        short = self.chat.shorten(text, limit)
        self.counts["shortened"] += short != text
        return short

    def _adapter(self, name: str | None) -> Adapter | None:
        return None if name is None else self.adapters[name]
