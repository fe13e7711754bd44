"""The product's passes, each ready to be called. The ledger counts them, and the `ledger` case times them on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from bench.workloads import ALPHA, RANK, Trees
from binac_fast.engine.decode import ROUND, DecodeBatch, Seat
from binac_fast.engine.kv_cache import PrefixCache
from binac_fast.engine.learner import Learner
from binac_fast.engine.path import Path
from binac_fast.engine.prefill import Prefill
from binac_fast.model.chat import Context
from binac_fast.model.decoder import Decoder
from binac_fast.model.lora import BASE, Adapter
from binac_fast.types import Example, Reply, Update

Call = Callable[[], object]


@dataclass(frozen=True)
class Sizes:
    """Every row is a revision in one of Bi-NAC's trees."""

    trees: Trees

    @property
    def context(self) -> int:
        return self.trees.prompt + self.trees.attempt + self.trees.feedback

    @property
    def decode_rows(self) -> int:
        return 8 * self.trees.count

    @property
    def decode_length(self) -> int:
        """Halfway through the revision."""
        return self.context + self.trees.revision // 2

    @property
    def update_rows(self) -> int:
        return 2 * self.trees.count

    @property
    def update_tokens(self) -> int:
        return self.update_rows * self.trees.revision


def revisions(sizes: Sizes, vocabulary: int, rows: int) -> list[Reply]:
    """Of random tokens. Eight share a prompt, four an attempt and two a feedback, and the header is one token."""
    trees = sizes.trees

    def tokens(length: int, sharers: int, row: int) -> tuple[int, ...]:
        return tuple(np.random.default_rng([sharers, row // sharers]).integers(vocabulary, size=length).tolist())

    def revision(row: int) -> Reply:
        history = tokens(trees.prompt, 8, row) + tokens(trees.attempt, 4, row) + tokens(trees.feedback, 2, row)
        ids = tokens(trees.revision, 1, row)
        return Reply([], Context((*history, 0), len(history)), ids, "", "actor", logp=[0.0] * len(ids))

    return list(map(revision, range(rows)))


def update_of(sizes: Sizes, vocabulary: int) -> Update:
    examples = [Example(reply, 1.0, 0.5) for reply in revisions(sizes, vocabulary, sizes.update_rows)]
    return Update("actor", examples, sizes.update_tokens)


class Passes:
    """On one decoder with a live adapter. Each method empties the KV cache, and leaves in it what its pass needs."""

    def __init__(self, decoder: Decoder, sizes: Sizes) -> None:
        self.decoder, self.sizes, self.vocabulary = decoder, sizes, decoder.spec.vocabulary
        self.adapter = Adapter(decoder.spec, decoder.runtime, RANK, ALPHA)
        slots = max(sizes.decode_rows, sizes.update_rows) * (sizes.context + sizes.trees.revision + ROUND)
        self.cache = PrefixCache(decoder.backend, slots)
        decoder.slots.reserve(RANK, 2)  # as for an actor and a critic
        (self.slot,) = decoder.slots.hold([self.adapter])
        self._prefill = Prefill(decoder, self.cache, slots)

    def decode(self, rows: int, pool: object = None) -> DecodeBatch:
        """Its `step` is the pass. With a pool, that is captured in a CUDA graph."""
        length, replies = self.sizes.decode_length, revisions(self.sizes, self.vocabulary, rows)
        batch = DecodeBatch(self.decoder, self.cache, rows, length + ROUND)
        if pool is not None:
            batch.capture(pool, torch.cuda.Stream())
        self.cache.clear()
        paths = [Path.of([*r.context.ids, *r.ids][: length - 1], r.context.header, self.adapter.label) for r in replies]
        claim = self.cache.claim(paths, spare=ROUND)
        slots = [np.concatenate([claim.slots[claim.forest.path(row)], claim.spare[row]]) for row in range(rows)]
        batch.load([Seat(held, length, 0, self.slot, 1.0) for held in slots])
        batch.begin_round(np.zeros((rows, ROUND), np.float32))
        return batch

    def prefill(self) -> Call:
        """Each tree's prompt, under the adapter."""
        firsts = revisions(self.sizes, self.vocabulary, self.sizes.decode_rows)[::8]
        paths = [Path.of(reply.context.ids[: self.sizes.trees.prompt], 0, self.adapter.label) for reply in firsts]
        self.cache.clear()
        return partial(self._prefill, paths, self.adapter)

    def update(self, recompute: bool = False) -> Call:
        """Forward, loss and backward in one micro-batch, in scope `reply`. The contexts are cached, as by a rollout.

        With `recompute`, each row is a micro-batch of its own, with activation checkpointing.
        """
        update, context = update_of(self.sizes, self.vocabulary), self.sizes.context
        self.cache.clear()
        self._prefill([Path.of(e.reply.context.ids[:context], context, BASE) for e in update.examples], None)
        learner = Learner(self._prefill, "reply", 1 if recompute else self.sizes.update_tokens)
        return partial(learner.backward, update, self.adapter)

    def refresh(self) -> Call:
        """What an optimiser step costs the next pass."""
        self.adapter.refresh()
        return partial(self.decoder.slots.hold, [self.adapter])
