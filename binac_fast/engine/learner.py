"""Replies to log-probs and gradients: pack them into forests, run the decoder once over each, apply the fused loss."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from binac_fast.engine.memory import TokenBudget
from binac_fast.engine.path import Path, pack_paths
from binac_fast.engine.prefill import Prefill
from binac_fast.model.lora import BASE, Adapter, Scope
from binac_fast.model.rows import select_rows
from binac_fast.types import Completion, Example, Update
from binac_kernels.head import Objective, policy_loss, token_logprobs
from binac_kernels.head.layout import MAX_LOG_RATIO
from binac_kernels.transfer import upload

LIVE = BASE + 1  # the label of tokens computed in the pass itself; the others are read from the KV cache
HEAD_WORKSPACE = 3 << 29  # bytes: enough for a tile of 8,192 tokens and as many logits
DISTILL_FLOOR = -5.0  # a distilled token with a lower log-prob is masked

Sums = Mapping[str, float | Tensor]  # of a micro-batch. They are read last, so the host prepares the next one meanwhile


@dataclass(frozen=True, eq=False)
class _Item:
    index: int
    reply: Completion
    path: Path  # context and reply, without the last token, from which nothing is predicted
    start: int  # of the live tokens

    @property
    def kind(self) -> tuple[float, bool]:
        """What the replies of one micro-batch have in common: the temperature, and whether they have log-probs."""
        return self.reply.temperature, self.reply.logp is not None


class Learner:
    def __init__(
        self, prefill: Prefill, scope: Scope, micro_batch_tokens: int, make_room: Callable[[int], None]
    ) -> None:
        """`make_room` has the sampler leave that many slots of the KV cache."""
        self._make_room = make_room
        self.prefilled = 0  # tokens of contexts that were not in the KV cache, so far
        self.prefill, self.scope = prefill, scope
        self.micro_batch = TokenBudget(micro_batch_tokens, "a single reply with activation checkpointing")
        self.decoder, self.cache = prefill.decoder, prefill.cache

    def score(self, replies: Sequence[Completion], adapter: Adapter | None) -> list[list[float]]:
        return self.micro_batch.fit(lambda: self._score(replies, adapter))

    def backward(
        self, update: Update, adapter: Adapter, reference: Adapter | None = None, teacher: Adapter | None = None
    ) -> Counter[str]:
        """Set `adapter.grad` to the gradient of the summed loss, and return the sums that the metrics need.

        The KL term pulls towards `reference`, and self-distillation towards `teacher`: by default the base model.
        """
        return self.micro_batch.fit(lambda: self._backward(update, adapter, reference, teacher))

    @torch.no_grad()
    def _score(self, replies: Sequence[Completion], adapter: Adapter | None) -> list[list[float]]:
        batches = self._micro_batches(replies, adapter)
        queued = [(items, self._logp(self._hidden(items, adapter), items)) for items, _ in batches]
        scores: list[list[float]] = [[] for _ in replies]
        for items, logp in queued:
            for item, row in zip(items, logp.cpu().split([len(item.reply.ids) for item in items]), strict=True):
                scores[item.index] = row.tolist()
        return scores

    def _backward(
        self, update: Update, adapter: Adapter, reference: Adapter | None, teacher: Adapter | None
    ) -> Counter[str]:
        objective = update.objective
        examples = [e for e in update.examples if e.weight and (objective.beta or e.teaches(objective))]
        replies = [example.completion for example in examples]
        turns = {example: example.self_distillation.turn for example in examples if example.self_distillation}
        adapter.grad.zero_()
        anchor = self._score(replies, reference) if objective.beta else None
        taught = dict(zip(turns, self._score(list(turns.values()), teacher), strict=True))
        counts = {"examples": len(examples), "dropped": len(update.examples) - len(examples)}
        parts: list[Sums] = [counts, {"advantaged": sum(example.teaches(objective) for example in examples)}]
        for items, live in self._micro_batches(replies, adapter):
            ref_logp = None if anchor is None else [anchor[item.index] for item in items]
            chosen = [examples[item.index] for item in items]
            parts.append(self._accumulate(items, chosen, ref_logp, taught, update, adapter, live))
        return _add_up(parts + self._distill(update, adapter))

    def _distill(self, update: Update, adapter: Adapter) -> list[Sums]:
        """Add the gradient of `update.distilled`. Its tokens stay out of the sums over the policy's own."""
        pairs = [(e.completion, scale) for e in update.distilled if (scale := e.weight * e.advantage(update.objective))]
        parts: list[Sums] = [{"distilled": len(pairs), "advantaged": len(pairs)}]
        for items, live in self._micro_batches([reply for reply, _ in pairs], adapter):
            scales = torch.tensor([pairs[item.index][1] for item in items for _ in item.reply.ids], dtype=torch.float32)
            with torch.enable_grad():
                logp = self._logp(self._hidden(items, adapter, recompute=live > self.micro_batch.tokens), items)
                masked = logp.detach() < DISTILL_FLOOR
                loss = -(upload(scales, logp.device).masked_fill(masked, 0) * logp).sum()
                loss.backward()
            value, nll, unpacked = loss.detach(), -logp.detach().sum(), sum(len(item.path) for item in items)
            parts += [
                {"loss": value, "distill_loss": value, "distill_nll": nll, "distill_masked": masked.float().sum()},
                {"live_tokens": live, "distill_tokens": len(scales), "unpacked_tokens": unpacked},
            ]
        return parts

    def _micro_batches(
        self, replies: Sequence[Completion], adapter: Adapter | None
    ) -> Iterator[tuple[list[_Item], int]]:
        """Runs of neighbouring paths, and their live tokens. Only a lone path may exceed the token budget."""
        items = []
        for index, reply in enumerate(replies):
            self.decoder.spec.require_same_rope(len(reply.context.ids) + len(reply.ids))
            start = 0 if adapter and self.scope == "all" else reply.context.header
            items.append(_Item(index, reply, Path.of(reply.context.followed_by(reply.ids[:-1]), start, LIVE), start))
        batch: list[_Item] = []
        live = cached = rows = 0
        for item in sorted(items, key=lambda item: (item.kind, item.path.key)):
            shared = item.path.shared(batch[-1].path if batch else None)
            if batch and (
                max(live + len(item.path) - max(shared, item.start), rows + len(item.reply.ids))
                > self.micro_batch.tokens
                or cached + max(0, item.start - shared) > self.cache.capacity
                or item.kind != batch[-1].kind
            ):
                yield batch, live
                batch, live, cached, rows, shared = [], 0, 0, 0, 0
            batch.append(item)
            live += len(item.path) - max(shared, item.start)
            cached += max(0, item.start - shared)
            rows += len(item.reply.ids)
        if batch:
            yield batch, live

    def _hidden(self, items: list[_Item], adapter: Adapter | None, recompute: bool = False) -> Tensor:
        """For each reply token, the hidden state that predicts it."""
        device = self.decoder.runtime.device
        forest = pack_paths([item.path for item in items])
        live, slots = forest.labels == LIVE, torch.zeros(len(forest), dtype=torch.int64)
        if not live.all():
            for index, held in enumerate(self._contexts([item.path.head(item.start) for item in items])):
                slots.numpy()[forest.path(index).numpy()[: len(held)]] = held
        parents = torch.cat([forest.path(i)[len(item.reply.context.ids) - 1 :] for i, item in enumerate(items)])
        keep, rows = (live.cumsum(0) - 1)[parents].unique(return_inverse=True)
        attend = self.decoder.backend.tree_attention(forest, live, slots, self.cache.layers)
        indices = forest.tokens[live], forest.positions[live], keep, rows
        tokens, positions, keep, rows = (upload(index, device) for index in indices)
        hidden = self.decoder(tokens, positions, attend, adapter, keep=keep, recompute=recompute)
        return select_rows(hidden, rows, repeats=True)

    def _contexts(self, paths: list[Path]) -> list[np.ndarray]:
        """The slots with each path's KV, which stay until the cache is next asked for some. The paths are sorted."""
        self._make_room(
            sum(len(path) - path.shared(before) for before, path in zip([None, *paths], paths, strict=False))
        )
        leases = [self.cache.acquire(path) for path in paths]
        held = [lease for lease in leases if lease]
        assert len(held) == len(paths)
        self.prefill(held)
        for lease in held:
            self.prefilled += len(lease.path) - lease.hit
            self.cache.release(lease)
        return [lease.slots for lease in held]

    def _logp(self, hidden: Tensor, items: list[_Item]) -> Tensor:
        decoder, temperature = self.decoder, items[0].reply.temperature
        inputs = hidden, decoder.head, self._targets(items), temperature, decoder.spec.logit_softcap
        return token_logprobs(*inputs, workspace_bytes=HEAD_WORKSPACE, backend=decoder.runtime.variant("head"))[0]

    def _targets(self, items: list[_Item]) -> Tensor:
        return self._joined([item.reply.ids for item in items], np.int64)

    def _joined(self, rows: Iterable[Sequence[float]], dtype: type[np.generic]) -> Tensor:
        return upload(torch.from_numpy(np.fromiter(chain.from_iterable(rows), dtype)), self.decoder.runtime.device)

    def _accumulate(
        self,
        items: list[_Item],
        examples: list[Example],
        ref_logp: list[list[float]] | None,
        teacher_logp: dict[Example, list[float]],
        update: Update,
        adapter: Adapter,
        live: int,
    ) -> Sums:
        device, objective = self.decoder.runtime.device, update.objective
        replies = [item.reply for item in items]
        lengths = torch.tensor([len(reply.ids) for reply in replies])
        owner = torch.arange(len(replies)).repeat_interleave(lengths)

        def per_token(rows: Sequence[Sequence[float]]) -> Tensor:
            return self._joined(rows, np.float32)

        def per_reply(values: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
            return upload(torch.tensor(values, dtype=dtype)[owner], device)

        known = [reply.logp for reply in replies if reply.logp is not None]
        old_logp = sampled_logp = per_token(known) if known else None
        # Where the advantage is exactly 0 in fp64, the kernel must not find a rounding error in fp32.
        signal = per_reply([bool(example.advantage(objective)) for example in examples])
        weights = per_reply([example.weight for example in examples])
        reference = None if ref_logp is None else per_token(ref_logp)
        with torch.enable_grad():
            hidden = self._hidden(items, adapter, recompute=live > self.micro_batch.tokens)
            if update.sequence_ratio and old_logp is not None:
                # Giving each token its reply's ratio yields the sequence-level loss and gradient.
                logp = self._logp(hidden.detach(), items)
                owners = upload(owner, device)
                sums = logp.new_zeros(len(replies)).index_add_(0, owners, logp - old_logp)
                old_logp = logp - sums[owners] / per_reply(lengths.tolist())
            fused_loss = partial(
                policy_loss,
                hidden,
                self.decoder.head,
                temperature=replies[0].temperature,
                softcap=self.decoder.spec.logit_softcap,
                workspace_bytes=HEAD_WORKSPACE,
                backend=self.decoder.runtime.variant("head"),
            )
            result = fused_loss(
                targets := self._targets(items),
                old_logp,
                signal * per_reply([example.reward for example in examples]),
                utility=signal * per_reply([example.utility for example in examples]),
                baseline=signal * per_reply([example.baseline for example in examples]),
                row_weight=weights,
                ref_logp=reference,
                shaped=per_reply([example.shaped for example in examples], torch.bool),
                objective=replace(objective, beta=0.0) if update.weighted_kl else objective,
            )
            loss, kl = result.loss, result.kl
            if update.weighted_kl and reference is not None:
                kl = _times_ratio(kl, self._logp(hidden, items), sampled_logp, reference)
                loss = loss + objective.beta * (weights * kl).sum()
            if any(example.self_distillation for example in examples):
                # cispo's term is the capped ratio times advantage times log-prob, and clips no gradient away.
                teachers = per_token([teacher_logp.get(e) or [0.0] * len(e.completion.ids) for e in examples])
                shares = per_reply([e.self_distillation.weight if e.self_distillation else 0.0 for e in examples])
                capped = Objective(epsilon_high=update.self_distillation_cap, kind="cispo")
                gain = teachers - result.logp
                loss = loss + fused_loss(targets, sampled_logp, gain, row_weight=shares, objective=capped).loss
            loss.backward()

        sums_of = {"loss": loss.detach(), "entropy": result.entropy, "kl": kl.detach(), "clipped": result.clipped}
        sums_of["nll"] = -result.logp
        if sampled_logp is not None:
            fresh = per_reply([reply.version == adapter.label for reply in replies])
            gap = (result.logp - sampled_logp).abs() * fresh
            # A low temperature magnifies rounding; scaled back, one limit serves every temperature.
            sums_of |= {"gap": gap, "scaled_gap": gap * min(replies[0].temperature, 1), "gap_tokens": fresh}
        sizes = {"tokens": len(owner), "live_tokens": live, "unpacked_tokens": sum(len(item.path) for item in items)}
        return {name: column.float().sum() for name, column in sums_of.items()} | sizes


def _add_up(parts: Sequence[Sums]) -> Counter[str]:
    tensors = [value for part in parts for value in part.values() if isinstance(value, Tensor)]
    read, totals = iter(torch.stack(tensors).tolist() if tensors else ()), Counter[str]()
    for part in parts:
        totals.update({name: next(read) if isinstance(value, Tensor) else value for name, value in part.items()})
    return totals


def _times_ratio(kl: Tensor, logp: Tensor, old_logp: Tensor | None, ref_logp: Tensor) -> Tensor:
    """Each token's k3 times its ratio. The product's slope is ratio·(logp − ref_logp), even where k3 was bounded."""
    fixed = logp.detach()
    ratio = 1.0 if old_logp is None else (fixed - old_logp).clamp(max=MAX_LOG_RATIO).exp()
    return ratio * (kl + (fixed - ref_logp) * (logp - fixed))
