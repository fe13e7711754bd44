"""A GRPO update in TRL's two trainers, in our subclass of one, and in our engine. All get the same random replies."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from bench.cases.attention import torch_varlen
from bench.cases.update import apply_updates
from bench.inputs import prompts, random_reward
from bench.ours import Ours
from bench.peers.async_grpo_trainer import run_async_trl, sdpa_varlen
from bench.peers.grpo_trainer import TrlRun, run_trl
from bench.sheet import OURS, Sheet
from bench.timing import release_memory
from binac_fast.problem import Messages
from binac_fast.types import Completion, Example, Update


def measure(sheet: Sheet, model: str) -> None:
    work = sheet.work
    rollout = partial(_random_replies, work.rollouts.reply)
    run = partial(run_trl, work, model, prompts(sheet, model)[0], options={}, rollout=rollout)
    theirs = sheet.attempt("TRL", {f"micro-batches of {rows}": partial(run, rows) for rows in work.trl_rows})
    if not theirs:
        return
    from binac_fast.reuse.grpo_trainer import SharedPrefixGRPOTrainer  # TRL is optional

    fitting = max(rows for rows in work.trl_rows if f"TRL, micro-batches of {rows}" in theirs)
    ours = run(fitting, subclass=SharedPrefixGRPOTrainer)
    sheet.note(*ours.notes)
    sheet.enter(f"{OURS}, micro-batches of {fitting}", ours.update)
    for name, stock in theirs.items():
        sheet.agree(f"gradient of {name}", *map(torch.as_tensor, (ours.gradient, stock.gradient)), whole_model=True)
    sheet.line("trl.peer", ours.update, *(sheet.enter(name, stock.update) for name, stock in theirs.items()))
    _beside_async_trainer(sheet, model, ours)


def _beside_async_trainer(sheet: Sheet, model: str, subclass: TrlRun) -> None:
    work = sheet.work
    examples, seconds, gradient = _engine_update(sheet, model, subclass.replies)
    release_memory(work)
    kernels = {"FlashAttention": None, "torch's varlen": torch_varlen} if work.cuda else {"SDPA": sdpa_varlen}
    settings = {
        f"{name}, micro-batches of {rows}": partial(run_async_trl, work, model, examples, rows, kernel)
        for name, kernel in kernels.items()
        for rows in work.trl_rows
    }
    theirs = sheet.attempt("AsyncGRPOTrainer", settings)
    for name, run in theirs.items():
        for side, ours in {"the engine": gradient, "the subclass": torch.as_tensor(subclass.gradient)}.items():
            sheet.agree(f"gradient of {name}, beside {side}", ours, torch.as_tensor(run.gradient), whole_model=True)
    figures = [sheet.enter(name, min(run.steps)) for name, run in theirs.items()]
    sheet.line("trl.async", subclass.update, *figures)
    sheet.line("trl.engine", seconds, *figures)


def _engine_update(
    sheet: Sheet, model: str, replies: list[tuple[Messages, list[int]]]
) -> tuple[list[Example], float, torch.Tensor]:
    """The on-policy examples with TRL's advantages, and the time and gradient of the engine's update on them."""
    ours = Ours.grpo(sheet.work, model, [messages for messages, _ in replies])
    own = [Completion([], ours.engine.chat.encode(messages), tuple(ids), "", "actor") for messages, ids in replies]
    rewards = torch.tensor(random_reward([reply.ids for reply in own])).view(-1, sheet.work.rollouts.group)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    rows = zip(own, ours.score(own, "actor"), advantages.flatten().tolist(), strict=True)
    examples = [Example(replace(reply, logp=logp), advantage) for reply, logp, advantage in rows]
    update = Update("actor", examples, sum(len(reply.ids) for reply in own))
    watch = sheet.time(f"{OURS}, engine", partial(apply_updates, ours, [update]), ours.engine.cache.clear)
    return examples, watch.seconds, ours.gradient("actor")


def _random_replies(length: int, conversations: list[Messages], trainer: Any) -> dict[str, Any]:
    """They share no first tokens, which sampled replies often do."""
    tokenizer = trainer.processing_class
    ids = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, return_dict=False)
    replies = np.random.default_rng(0).integers(len(tokenizer), size=(len(ids), length))
    return {"prompt_ids": ids, "completion_ids": replies.tolist(), "logprobs": None}
