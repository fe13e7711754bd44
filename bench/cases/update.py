"""Bi-NAC's update of actor and critic: forward, loss, backward and AdamW, on trees of random tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bench.floors import Work
from bench.inputs import random_prompts
from bench.machine import gemm_rate
from bench.ours import Ours
from bench.peers.losses import liger_logits_loss, plain_loss
from bench.peers.models import add_liger, flat, load_base, with_adapters
from bench.peers.peft_update import PeftUpdate
from bench.sheet import OURS, Figure, Sheet
from bench.timing import release_memory
from bench.workloads import Trees, Workload
from binac_fast.engine.engine import ModelEngine
from binac_fast.model.chat import Context
from binac_fast.types import Completion, Example, Update
from binac_kernels import pack_forest

ROLES = ("actor", "critic")


@dataclass(frozen=True)
class _Result:
    updates: list[Update]
    header: Sequence[int]
    loss: float
    gradients: dict[str, Tensor]
    seconds: float
    reused_seconds: float


def measure(sheet: Sheet, model: str) -> None:
    """One model and one KV cache are loaded at a time."""
    ours = _scope_reply(sheet, model)
    release_memory(sheet.work)
    sheet.line("update.scope", ours.seconds, _scope_all(sheet, model))
    release_memory(sheet.work)
    best = _peer(sheet, model, ours)
    sheet.line("update.peer", ours.seconds, best)
    sheet.line("update.reused", ours.reused_seconds, best)


def _assemble(work: Workload, model: str, scope: str) -> tuple[Ours, dict[str, list[Completion]], list[Update]]:
    ours = Ours.binac(work, model, random_prompts(1, 8), adapter_scope=scope)
    replies = _trees(work.trees, ours.engine)
    return ours, replies, _updates(ours, replies)


def _scope_reply(sheet: Sheet, model: str) -> _Result:
    ours, replies, updates = _assemble(sheet.work, model, "reply")
    engine = ours.engine

    def roll_out() -> None:
        """One token of each reply leaves the KV that a rollout would."""
        engine.cache.clear()
        for role in ROLES:
            ours.sample([reply.context for reply in replies[role]], role, 1)
        engine.learner.prefilled = 0

    cold = sheet.time(OURS, partial(apply_updates, ours, updates), engine.cache.clear)
    gradients = {role: ours.gradient(role) for role in ROLES}
    reused = sheet.time(f"{OURS}, KV reused", partial(apply_updates, ours, updates), roll_out)
    sheet.require("context tokens computed again after the rollout", engine.learner.prefilled, 0)
    for role in ROLES:
        sheet.agree(f"{role}'s gradient with KV reused", ours.gradient(role), gradients[role], whole_model=True)
    sheet.line("update.floor", cold.seconds, _floor(sheet, engine, replies))
    return _Result(updates, engine.chat.header, cold.result, gradients, cold.seconds, reused.seconds)


def _scope_all(sheet: Sheet, model: str) -> Figure:
    ours, _, updates = _assemble(sheet.work, model, "all")
    name = f"{OURS}, scope all"
    return Figure(name, sheet.time(name, partial(apply_updates, ours, updates), ours.engine.cache.clear).seconds)


def _peer(sheet: Sheet, model: str, ours: _Result) -> Figure | None:
    def check(name: str, result: tuple[float, dict[str, list[Tensor]]]) -> None:
        sheet.agree(f"loss of {name}", torch.tensor(ours.loss), torch.tensor(result[0]), whole_model=True)
        for role in ROLES:
            sheet.agree(f"{role}'s gradient of {name}", ours.gradients[role], flat(result[1][role]), whole_model=True)

    work, base = sheet.work, load_base(sheet.work, model)
    if work.cuda:
        add_liger(base)
    peer = PeftUpdate(with_adapters(base, ROLES, ours.header), liger_logits_loss if work.table == "gpu" else plain_loss)
    settings = {f"micro-batches of {rows}": partial(peer.apply, ours.updates, rows) for rows in work.peft_rows}
    return sheet.best("transformers + PEFT" + " + Liger" * (work.table == "gpu"), settings, check)


def _trees(sizes: Trees, engine: ModelEngine) -> dict[str, list[Completion]]:
    """Each role's replies. The prompt's length counts its header; each later context adds one."""
    rng, header = np.random.default_rng(0), engine.chat.header
    replies: dict[str, list[Completion]] = {role: [] for role in ROLES}

    def ids(count: int) -> tuple[int, ...]:
        return tuple(rng.integers(engine.decoder.spec.vocabulary, size=count).tolist())

    def reply(role: str, history: tuple[int, ...], length: int) -> tuple[int, ...]:
        replies[role].append(Completion([], Context(history + header, len(history)), new := ids(length), "", role))
        return new

    for _ in range(sizes.count):
        problem = ids(sizes.prompt - len(header))
        for _ in range(2):
            answered = problem + header + reply("actor", problem, sizes.attempt)
            for _ in range(2):
                advised = answered + reply("critic", answered, sizes.feedback)
                for _ in range(2):
                    reply("actor", advised, sizes.revision)
    return replies


def _updates(ours: Ours, replies: dict[str, list[Completion]]) -> list[Update]:
    """On-policy. The advantages take both signs, around a mean that keeps the loss far from 0."""
    updates = []
    for role, own in replies.items():
        rows = zip(own, ours.score(own, role), np.resize([1.0, -0.3, 0.6], len(own)).tolist(), strict=True)
        examples = [Example(replace(reply, logp=logp), advantage) for reply, logp, advantage in rows]
        updates.append(Update(role, examples, sum(len(reply.ids) for reply in own)))
    return updates


def apply_updates(ours: Ours, updates: list[Update]) -> float:
    loss = 0.0
    for update in updates:
        loss += ours.engine.backward(update).loss / update.normaliser
        ours.optimizers[update.adapter].apply(update.normaliser, 1)
    return loss


def _floor(sheet: Sheet, engine: ModelEngine, replies: dict[str, list[Completion]]) -> Figure:
    work, every = Work(engine.decoder.spec), [reply for own in replies.values() for reply in own]
    shared = len(pack_forest([reply.context.ids[: reply.context.header] for reply in every]))
    trained = 2 * work.reply_flops(sum(len(reply.ids) for reply in every))
    flops = work.context_flops(shared) + trained
    rows = 2 * work.context_flops(sum(len(reply.context.ids) for reply in every)) + trained
    sheet.note(f"separate rows take {rows / flops:.1f} × the FLOPs")
    return sheet.enter("floor", flops / gemm_rate(sheet))
