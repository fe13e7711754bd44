"""The update in TRL's own trainer, with our subclass and without. Both get the same random replies."""

from functools import partial
from typing import Any

import numpy as np
import torch

from bench.inputs import prompts
from bench.peers.grpo_trainer import run_trl
from bench.sheet import OURS, Sheet
from binac_fast.problem import Messages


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


def _random_replies(length: int, conversations: list[Messages], trainer: Any) -> dict[str, Any]:
    """They share no first tokens, which sampled replies often do."""
    tokenizer = trainer.processing_class
    ids = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, return_dict=False)
    replies = np.random.default_rng(0).integers(len(tokenizer), size=(len(ids), length))
    return {"prompt_ids": ids, "completion_ids": replies.tolist(), "logprobs": None}
