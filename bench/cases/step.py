"""Whole steps: sampling, rewards, update and AdamW. Each side has a process of its own, for its peak memory."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from bench.inputs import prompts, random_prompts, random_reward, words
from bench.lines import MEMORY_LIMIT_GIB
from bench.machine import rollout_floor
from bench.ours import Ours
from bench.peers.grpo_trainer import TrlRun, run_trl
from bench.sheet import OURS, Figure, Sheet
from bench.timing import Stopwatch, isolated, now, peak_bytes
from bench.workloads import Workload
from binac_fast.engine import learner
from binac_fast.engine.decode import DecodeBatch
from binac_fast.engine.prefill import Prefill
from binac_fast.model.loading import Pretrained
from binac_fast.problem import Messages, Problem
from binac_fast.rollout import RolloutContext
from binac_fast.runs.settings import make_config
from binac_fast.tasks import Task
from binac_fast.trainer.optimizer import Optimizer
from binac_fast.types import Completion

PHASES = {
    "prefill": (Prefill, "__call__"),
    "decode": (DecodeBatch, "start"),
    "forward": (learner.Learner, "_hidden"),
    "head and loss": (learner, "policy_loss"),
    "backward": (torch.Tensor, "backward"),
    "AdamW": (Optimizer, "apply"),
}


@dataclass(frozen=True)
class OurRun:
    seconds: float
    phases: dict[str, float]
    peak_bytes: int
    trained_tokens: int  # of the last step, with every row counted in full
    gradients: dict[str, np.ndarray]  # on the replies of each of TRL's runs


def measure(sheet: Sheet, model: str) -> None:
    """Beside TRL with its default generation."""
    conversations, prompt_tokens = prompts(sheet, model)
    settings = _micro_batches(sheet.work)
    ours, theirs = _beside_trl(sheet, model, conversations, settings)
    sheet.line("step.floor", ours.seconds, rollout_floor(sheet, Pretrained(model).spec, prompt_tokens, update=True))
    peaks = {name: Figure(name, run.peak_bytes) for name, run in theirs.items()}
    sheet.line("step.memory", ours.peak_bytes, peaks.get(f"TRL, {[*settings][-1]}"))
    sheet.line("step.least_memory", ours.peak_bytes, *peaks.values())


def measure_bfloat16(sheet: Sheet, model: str) -> None:
    """On a CPU: both sides in bf16, and ours in fp32 as well."""
    conversations, fp32 = prompts(sheet, model)[0], replace(sheet.work, precision="float32")
    sheet.work = replace(sheet.work, precision="bfloat16")
    ours, _ = _beside_trl(sheet, model, conversations, _micro_batches(fp32))
    name, wider = f"{OURS}, fp32", isolated(_run_ours, fp32, model, conversations, {})
    sheet.line("bfloat16.gain", ours.seconds, sheet.enter(name, wider.seconds))


def measure_general(sheet: Sheet, model: str) -> None:
    """Under `--decoder general`, beside TRL and beside the packed decoder."""
    conversations = prompts(sheet, model)[0]
    ours, _ = _beside_trl(sheet, model, conversations, _micro_batches(sheet.work), "general")
    packed = isolated(_run_ours, sheet.work, model, conversations, {})
    sheet.line("general.packed", ours.seconds, sheet.enter(f"{OURS}, packed decoder", packed.seconds))


def _micro_batches(work: Workload) -> dict[str, tuple[int, dict[str, Any]]]:
    return {f"micro-batches of {rows}": (rows, {}) for rows in sorted(work.trl_rows)}


def measure_fastest(sheet: Sheet, model: str) -> None:
    """Beside TRL's faster ways to generate, with Liger's layers."""
    work, sizes = sheet.work, sheet.work.rollouts
    length = (sizes.prompt or 0) + sizes.reply
    blocks = {"num_blocks": 2 * sizes.rows * -(-length // 256), "max_batch_tokens": 8 * length}  # pages of 256
    generation: dict[str, dict[str, Any]] = {
        "default generation": {},
        "continuous batching": {
            "use_transformers_continuous_batching": True,
            "transformers_continuous_batching_config": blocks,
        },
        # Like ours, it then takes the sampler's log-probs on trust, and saves a forward pass.
        "vLLM": {"use_vllm": True, "vllm_max_model_length": length + 1, "vllm_importance_sampling_correction": False},
    }
    rows, liger = min(work.trl_rows), {"use_liger_kernel": work.cuda}
    settings = {name: (rows, options | liger) for name, options in generation.items()}
    _beside_trl(sheet, model, prompts(sheet, model)[0], settings)


def _beside_trl(
    sheet: Sheet,
    model: str,
    conversations: list[Messages],
    settings: dict[str, tuple[int, dict[str, Any]]],
    decoder: str = "packed",
) -> tuple[OurRun, dict[str, TrlRun]]:
    work, sizes = sheet.work, sheet.work.rollouts

    def trl(setting: str, rows: int, options: dict[str, Any]) -> TrlRun:
        if options.get("use_vllm"):
            import_module("vllm")  # TRL's own error would not name the missing module
        run = isolated(run_trl, work, model, conversations, rows, options)
        sheet.enter(f"TRL, {setting}", min(run.steps))
        sheet.note(*run.notes)
        return run

    theirs = sheet.attempt("TRL", {name: partial(trl, name, *setting) for name, setting in settings.items()})
    replays = {name: run.replies for name, run in theirs.items()}
    ours = isolated(_run_ours, work, model, conversations, replays, decoder)
    sheet.enter(OURS, ours.seconds)
    sheet.record.phases[OURS] = ours.phases

    chat = Pretrained(model).chat()
    expected = sum(sizes.group * (chat.length(messages) + sizes.reply - 1) for messages in conversations)
    sheet.require(f"tokens trained on by {OURS}", abs(ours.trained_tokens - expected), 0)
    for name, run in theirs.items():
        step, rollout = min(zip(run.steps, run.rollouts, strict=True))
        sheet.record.phases[name] = {"sampling": rollout, "update": step - rollout}
        sheet.require(f"reply lengths of {name}", max(abs(length - sizes.reply) for length in run.reply_lengths), 0)
        gradients = map(torch.as_tensor, (ours.gradients[name], run.gradient))
        sheet.agree(f"gradient of {name}", *gradients, whole_model=True)
    figures = (Figure(name, min(run.steps)) for name, run in theirs.items())
    sheet.line(f"{sheet.record.case}.peer", ours.seconds, *figures)
    return ours, theirs


def _run_ours(
    work: Workload,
    model: str,
    conversations: list[Messages],
    replays: dict[str, list[tuple[Messages, list[int]]]],
    decoder: str = "packed",
) -> OurRun:
    ours = Ours.grpo(work, model, conversations, decoder=decoder)
    watch = Stopwatch(work, ours.step).start().repeat()
    phases, peak, gradients = _phases(work, ours.step), peak_bytes(work.device), {}
    for name, replies in replays.items():
        with patch.object(RolloutContext, "generate", _replaying(ours, replies)):
            ours.step()
        gradients[name] = ours.gradient("actor").numpy()
    return OurRun(watch.seconds, phases, peak, watch.result.metrics["tokens/update"], gradients)


def _phases(work: Workload, step: Callable[[], object]) -> dict[str, float]:
    """One more step, with a clock around each phase. In scope `all` none of them runs inside another."""
    seconds = dict.fromkeys(PHASES, 0.0)

    def clocked(phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            start = now(work)
            result = function(*arguments, **keywords)
            seconds[phase] += now(work) - start
            return result

        return call

    with ExitStack() as stack:
        for phase, (owner, name) in PHASES.items():
            stack.enter_context(patch.object(owner, name, clocked(phase, getattr(owner, name))))
        start = now(work)
        step()
        return seconds | {"the rest": now(work) - start - sum(seconds.values())}


def _replaying(ours: Ours, replies: list[tuple[Messages, list[int]]]) -> Callable[..., Any]:
    """A `generate` that returns another trainer's replies, so that the two gradients can be compared."""
    given = [Completion(messages, ours.engine.chat.encode(messages), ids, "", "actor") for messages, ids in replies]
    for reply, logp in zip(given, ours.score(given, "actor"), strict=True):
        reply.logp = logp

    async def generate(ctx: RolloutContext, messages: Messages, *_: Any, **__: Any) -> list[Completion]:
        return [reply for reply in given if reply.messages == messages]

    return generate


def measure_dropped(sheet: Sheet, model: str) -> None:
    """What it saves when every second group has equal rewards, and so no advantage."""
    conversations, tied = prompts(sheet, model)[0], []

    def reward(prompts: list[Messages], completion_ids: list[list[int]]) -> list[float]:
        scores = zip(prompts, random_reward(completion_ids), strict=True)
        return [0.0 if prompt in tied else score for prompt, score in scores]

    ours = Ours.grpo(sheet.work, model, conversations, reward)
    name = f"{OURS}, no group dropped"
    whole = sheet.time(name, ours.step)
    tied += conversations[1::2]
    half = sheet.time(OURS, ours.step)
    trained = [watch.result.metrics["tokens/update"] for watch in (half, whole)]
    sheet.note(f"the update takes {trained[0]:,} tokens in place of {trained[1]:,}")
    sheet.line("dropped.gain", half.seconds, Figure(name, whole.seconds))


def measure_default_run(sheet: Sheet, model: str) -> None:
    """Bi-NAC with the default sizes, and every prompt, diagnostic and reply as long as they allow."""
    seconds, peak = isolated(_default_run, sheet.work, model)
    sheet.enter(f"{OURS}, a step", seconds)
    sheet.line("memory.peak", peak, Figure("limit", MEMORY_LIMIT_GIB << 30))


def _default_run(work: Workload, model: str) -> tuple[float, int]:
    config = make_config({"model": model, "task": "numbers", "device": work.device, **work.default_run})

    def diagnose(problems: Sequence[Problem], answers: Sequence[str]) -> list[str]:
        return [words(config.max_diagnostic_tokens, seed) for seed in range(len(answers))]

    problems = [Problem(messages) for messages in random_prompts(config.problems, config.max_prompt_tokens)]
    defaults = {"max_staleness": config.max_staleness, "draft_tokens": config.draft_tokens}
    ours = Ours(work, model, Task(problems, [], random_reward, diagnose), **defaults | work.default_run)
    return Stopwatch(work, ours.step).start().repeat().seconds, peak_bytes(work.device)
