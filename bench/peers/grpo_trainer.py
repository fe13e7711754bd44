"""GRPO steps in TRL's own trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback

from bench.inputs import random_reward
from bench.peers.models import factors, flat, load_base, with_adapters
from bench.timing import MOST_REPEATS, now, peak_bytes, repeats
from bench.workloads import LR, MAX_GRAD_NORM, Workload
from binac_fast.problem import Messages


@dataclass
class TrlRun:
    steps: list[float] = field(default_factory=list)  # seconds
    rollouts: list[float] = field(default_factory=list)  # seconds from a step's start to its rewards
    reply_lengths: set[int] = field(default_factory=set)
    replies: list[tuple[Messages, list[int]]] = field(default_factory=list)  # of the first step
    gradient: np.ndarray | None = None  # of the first step
    peak_bytes: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def update(self) -> float:
        """The fewest seconds from a step's rewards to its end."""
        return min(step - rollout for step, rollout in zip(self.steps, self.rollouts, strict=True))


class StepObserver(TrainerCallback):
    """Times each step from `start`, keeps the first one's gradient, and ends the training once it has enough."""

    def __init__(self, work: Workload, model: Any, run: TrlRun) -> None:
        self.work, self.model, self.run, self.start = work, model, run, 0.0

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self.run.gradient is None:
            self.run.gradient = flat([weight.grad for weight in factors(self.model, "actor")]).numpy()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        steps = self.run.steps
        steps.append(now(self.work) - self.start)
        control.should_training_stop = len(steps) >= 1 + self.work.cuda + repeats(self.work, min(steps))


class _Observer(StepObserver):
    def reward(self, prompts: list[Messages], completion_ids: list[list[int]], **_: Any) -> list[Any]:
        self.run.rollouts.append(now(self.work) - self.start)
        self.run.reply_lengths |= set(map(len, completion_ids))
        self.run.replies = self.run.replies or list(zip(prompts, map(list, completion_ids), strict=True))
        return random_reward(completion_ids)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = now(self.work)


def training_arguments(work: Workload, rows: int) -> dict[str, Any]:
    """What both of TRL's trainers are told, for micro-batches of `rows`."""
    return {
        "num_generations": work.rollouts.group,
        "max_completion_length": work.rollouts.reply,
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": work.rollouts.rows // rows,
        "gradient_checkpointing": False,
        "bf16": work.precision == "bfloat16",
        "use_cpu": not work.cuda,
        "learning_rate": LR,
        "max_grad_norm": MAX_GRAD_NORM,
        "max_steps": MOST_REPEATS + 2,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def run_trl(
    work: Workload,
    model: str,
    prompts: Sequence[Messages],
    rows: int,
    options: dict[str, Any],
    subclass: Any = None,
    rollout: Callable[..., dict[str, Any]] | None = None,
) -> TrlRun:
    """Every step is on the same prompts, in micro-batches of `rows` and without activation checkpointing."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    run = TrlRun()
    base = load_base(work, model, None if options.get("use_liger_kernel") else run.notes.append)
    policy = with_adapters(base, ["actor"])
    observer, no_token = _Observer(work, policy, run), [policy.config.vocab_size]
    endless = {"ignore_eos": True, "stop_token_ids": []} if options.get("use_vllm") else {"eos_token_id": no_token}
    with TemporaryDirectory() as folder:
        config = GRPOConfig(folder, generation_kwargs=endless, **training_arguments(work, rows), **options)
        trainer = (subclass or GRPOTrainer)(
            policy,
            observer.reward,
            config,
            Dataset.from_dict({"prompt": list(prompts)}),
            processing_class=AutoTokenizer.from_pretrained(model, padding_side="left"),
            callbacks=[observer],
            rollout_func=rollout,
        )
        trainer.eos_token_ids = no_token  # after which it would cut a reply
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    if policy.is_gradient_checkpointing:
        raise RuntimeError("TRL turned activation checkpointing on")
    run.peak_bytes = peak_bytes(work.device)
    return run
