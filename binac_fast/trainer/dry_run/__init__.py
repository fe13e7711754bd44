"""`binac train --dry-run`: what training would read, send, reward and allocate. It loads no weights."""

import math
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from binac_fast.data.order import draw
from binac_fast.errors import UserError
from binac_fast.rewards.judge import transcript
from binac_fast.runs.folder import require_unused
from binac_fast.runs.start import Start, fresh, resumed
from binac_fast.runs.trackers import require_trackers
from binac_fast.trainer.display import Display
from binac_fast.trainer.dry_run.memory import memory_lines
from binac_fast.trainer.dry_run.rewards import checker_line, reward_lines
from binac_fast.trainer.dry_run.stand_in import prompts, stand_in_assembly
from binac_fast.trainer.preparation import prepare
from binac_fast.trainer.problems import read_task


def show_dry_run(given: Mapping[str, Any], out: Path | None, gpu_memory: float | None, display: Display) -> None:
    """`gpu_memory` is in GiB, and takes the place of the memory that is free here."""
    start = _start({**given, **_device(given.get("device"), gpu_memory)}, out)
    require_trackers(start.config.report_to)
    task = read_task(start.config, training=True)
    if not task.train:
        raise UserError(f"the task {start.config.task} has no problems to train on")
    prepared = prepare(start.config, task, start.adapters, start.references)
    config, problems = prepared.config, prepared.task.train
    with closing(stand_in_assembly(prepared)) as assembly:
        display.setup(assembly)
        epochs = config.steps * config.problems / len(problems)
        display.say(f"{config.steps:,} steps of {config.problems:,} problems: {epochs:,.3g} epochs")
        if config.most_problems > config.problems:
            effect = "fewer steps" if config.epochs else "more epochs"
            display.say(f"A step may draw up to {config.most_problems:,} problems, which makes for {effect}")
        (problem,) = draw(problems, config.seed, 0, 1)
        for role, context in prompts(assembly, problem).items():
            if isinstance(context, list):
                display.section(f"Messages for {role}", transcript(context))
                continue
            text = prepared.chat.tokenizer.decode(context.ids, clean_up_tokenization_spaces=False)
            display.section(f"Prompt for {role}: {len(context.ids):,} tokens", text)
        display.section("Rewards on that problem", "\n".join(reward_lines(assembly, problem)))
        if assembly.grading.checker:
            display.section("The checker on that problem", checker_line(assembly, problem))
        display.section("Planned memory", "\n".join(memory_lines(prepared, gpu_memory)))
    display.say("\nThis was a dry run: no weights were loaded, and no run folder was written.")


def _device(asked: str | None, gpu_memory: float | None) -> dict[str, str]:
    if gpu_memory is None:
        if asked == "cuda" and not torch.cuda.is_available():
            raise UserError("torch finds no GPU; to plan for one, give its size with --gpu-memory")
        return {}
    if not (isinstance(gpu_memory, int | float) and 0 < gpu_memory < math.inf):
        raise UserError(f"--gpu-memory must be a number of GiB above 0, not {gpu_memory!r}")
    if asked == "cpu":
        raise UserError("--gpu-memory plans for a GPU, and does not go with --device cpu")
    return {"device": "cuda"}


def _start(given: Mapping[str, Any], out: Path | None) -> Start:
    if out and given.get("resume") and out.is_dir():
        return resumed(out, given)
    if out:
        require_unused(out)
    return fresh(given)
