"""From a config to a model, a task and a method that are ready to run. Everything quick to check comes first."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from binac_fast.config import Config
from binac_fast.engine.budgets import GIB, Budgets, free_memory, plan_budgets, require_room_for_weights, weight_bytes
from binac_fast.engine.engine import Engine
from binac_fast.engine.ranks import World
from binac_fast.engine.self_check import Kernels, Workload, checked_decoder, example_contexts
from binac_fast.errors import UserError
from binac_fast.integrations.vllm.checks import require_same_policy, require_usable
from binac_fast.integrations.vllm.sampler import VllmSampler
from binac_fast.methods import Method, method_class
from binac_fast.model.chat import ChatFormat
from binac_fast.model.families import ModelSpec
from binac_fast.model.loading import Pretrained
from binac_fast.model.lora import Adapter, Lora
from binac_fast.model.runtime import Runtime, choose_device
from binac_fast.problem import Messages, Problem
from binac_fast.rewards.grading import Grading
from binac_fast.rollout import Stream
from binac_fast.runs.export import StoredAdapter, export_adapter
from binac_fast.runs.objects import require_objects
from binac_fast.tasks import Task, TaskOptions, ifeval, load_task, set_aside, wordings
from binac_fast.trainer.targets import keep_targets, target_modules

ADAPTER_COPIES = 3  # of its weights in fp32: they, their gradient and the working copy
SAVED_COPIES = 3  # on the host: the weights and moments of the last finished step
OPTIMISER_COPIES = 2  # AdamW's moments

Folders = Mapping[str, str | Path | None]


@dataclass(frozen=True)
class Assembly:
    config: Config
    world: World
    model: Pretrained
    task: Task  # without the problems that are too long
    budgets: Budgets
    engine: Engine
    stream: Stream
    grading: Grading
    method: Method[Any]
    kernels: Kernels | None = None  # what the start-up check chose, on a GPU

    def close(self) -> None:
        self.stream.close()


def read_task(config: Config, *, training: bool) -> Task:
    validating = config.eval_split == "validation"
    reads_data = training or validating or not config.eval_data
    require_objects(config, [*(["data"] if reads_data else []), "eval_data", "reward", "env"])
    options = TaskOptions(
        data=config.data,
        eval_data=config.eval_data,
        columns=dict(pair.split("=", 1) for pair in config.column),
        eval_size=config.eval_size,
        unsafe_code=config.unsafe_code,
        own_reward=bool(config.reward),
        training=training or validating,
        env=config.env,
        raw_prompts=config.raw_prompts,
    )
    task = load_task(config.task, options)
    if config.raw_prompts:
        train, test = ([replace(problem, raw=True) for problem in side] for side in (task.train, task.test))
        task = replace(task, train=train, test=test)
    if not validating:
        return task
    train, aside = set_aside(task.train, config.eval_size)
    return replace(task, train=train if training else [], test=aside, held_out=task.held_out | wordings(aside))


class Prepared(NamedTuple):
    """What is known before any weights are read."""

    config: Config  # with the steps that --epochs come to
    grading: Grading
    model: Pretrained
    chat: ChatFormat
    task: Task  # without the problems that are too long
    longest: int  # conversation, in tokens
    stored: dict[str, StoredAdapter]
    frozen: dict[str, StoredAdapter]  # the references


def prepare(config: Config, task: Task, adapters: Folders, references: Folders | None = None) -> Prepared:
    grading = Grading(
        config, task.reward, task.diagnose or (ifeval.diagnose if "ifeval_reward" in config.reward else None)
    )
    for problem in task.train[:1] + task.test[:1]:
        grading.rewards.check(problem)
    if method_class(config.method).reads_verdicts and task.train and not grading.has_accuracy:
        raise UserError(
            f"{config.method} must know which replies are right; "
            f"give --accuracy-reward with one of {', '.join(grading.rewards.names)}"
        )
    stored, frozen = (
        {name: StoredAdapter(Path(folder)) for name, folder in folders.items() if folder}
        for folders in (adapters, references or {})
    )
    model = Pretrained(config.model)
    chat = model.chat(config.template_arguments)
    for adapter in stored.values():
        adapter.require_scope(config.adapter_scope, chat)
    model.spec.require_same_rope(config.longest(1, chat.length))
    task, longest = _within_limits(task, config, chat, model.spec.max_positions)
    target_modules(config.target_modules, model.spec)
    if config.epochs and task.train:
        steps = math.ceil(round(config.epochs * len(task.train) / config.problems, 6))
        config, grading.rewards.state.max_steps = config.model_copy(update={"steps": steps}), steps
    return Prepared(config, grading, model, chat, task, longest, stored, frozen)


def assemble(
    config: Config,
    task: Task,
    world: World,
    adapters: Folders,
    references: Folders | None = None,
    trains: bool = True,
    timings: Path | None = None,
) -> Assembly:
    """`adapters` names the folder that an adapter is read from; the others start fresh.

    `references` names the same for what an adapter's KL term pulls towards; for the others that is the base model.
    `timings` is the file in which a run that is being resumed kept its card's timings.
    """
    choose_device(config.device)
    config, grading, model, chat, task, longest, stored, frozen = prepare(config, task, adapters, references)
    device = torch.device("cuda", torch.cuda.current_device()) if config.device == "cuda" else torch.device("cpu")
    runtime = replace(Runtime.on(device, config.kernels, config.dtype), trains=trains)
    runtime.require_support()
    require_room_for_weights(model.spec, runtime)
    rates = config.learning_rates()
    _require_room_for_adapters(config, model.spec, runtime, len(rates) + len(frozen))
    server = _connect(config, model, chat, runtime, longest)
    lag = config.max_staleness if task.train else 0
    if device.type == "cuda":
        work = Workload.filling(device, model.spec, config.lora_rank, (1 + lag) * len(rates))
        contexts, scopes = example_contexts(chat), [config.adapter_scope]
        decoder, kernels = checked_decoder(model.decoder, work, runtime, contexts, scopes, world, earlier=timings)
    else:
        decoder, kernels = model.decoder(runtime), None
    runtime = decoder.runtime
    live = {name: _adapter(config, model.spec, runtime, stored.get(name)) for name in rates}
    anchors = {name: _adapter(config, model.spec, runtime, source) for name, source in frozen.items()}
    budgets = plan_budgets(
        model.spec,
        runtime,
        free_memory(device) - held_back(config, model.spec, lag),
        longest,
        cache_tokens=config.cache_tokens,
        micro_batch_tokens=config.micro_batch_tokens,
        decode_rows=config.decode_rows,
    )
    engine = Engine(
        decoder, chat, live, config.adapter_scope, budgets, server, draft_tokens=config.draft_tokens, versions=1 + lag
    )
    engine.references.update(anchors)
    if server:
        probe = _adapter(config, model.spec, runtime, None)
        require_same_policy(server, probe, example_contexts(chat), engine.learner.score)
    method = method_class(config.method)(config, task, chat.length)
    return Assembly(config, world, model, task, budgets, engine, Stream(engine), grading, method, kernels)


def _adapter(config: Config, spec: ModelSpec, runtime: Runtime, stored: StoredAdapter | None) -> Adapter:
    """Every fresh one starts from the same A: an average of two is then an adapter of the same kind."""
    adapter = Adapter(spec, runtime, config.lora_rank, config.lora_alpha, config.seed)
    if stored:
        stored.load_into(adapter)
    if config.target_modules is not None:
        keep_targets(adapter, config.target_modules, stored.folder if stored else None)
    return adapter


def adapter_bytes(config: Config, spec: ModelSpec) -> int:
    """Of one adapter's weights."""
    layer = sum(Lora.size(packing, config.lora_rank) for packing in spec.packings.values())
    return spec.layers * layer * torch.float32.itemsize


def held_back(config: Config, spec: ModelSpec, lag: int | None = None) -> int:
    """The bytes that training takes after the budgets are planned: AdamW's moments, and stale weights' copies."""
    rates, lag = config.learning_rates().values(), config.max_staleness if lag is None else lag
    moments = OPTIMISER_COPIES * sum(map(bool, rates))
    return adapter_bytes(config, spec) * (moments + len(rates) * (lag and 3 * lag + 1))  # snapshots and slots


def _require_room_for_adapters(config: Config, spec: ModelSpec, runtime: Runtime, count: int) -> None:
    copies = ADAPTER_COPIES + OPTIMISER_COPIES + (SAVED_COPIES if runtime.device.type == "cpu" else 0)
    needed = count * copies * adapter_bytes(config, spec)
    if needed > (free := free_memory(runtime.device) - weight_bytes(spec, runtime)):
        raise UserError(
            f"adapters of --lora-rank {config.lora_rank} need {needed / GIB:,.1f} GiB on {runtime.device}, "
            f"where {free / GIB:.1f} are free beside the model"
        )


def _connect(config: Config, model: Pretrained, chat: ChatFormat, runtime: Runtime, longest: int) -> VllmSampler | None:
    if not config.rollout_server:
        return None
    export = partial(export_adapter, scope="all", chat=chat, base_model=model.name)
    server = VllmSampler(config.rollout_server, model.name, chat, export, config.decode_rows)
    temperatures = [value for name, value in config if name.endswith("temperature") and value is not None]
    require_usable(server, Adapter(model.spec, runtime, config.lora_rank, config.lora_alpha), longest, temperatures)
    return server


def _within_limits(task: Task, config: Config, chat: ChatFormat, positions: int) -> tuple[Task, int]:
    """The task without its over-long problems, and the longest conversation that the others can lead to."""
    sizes = range(1, config.max_prompt_tokens + 1)
    limit = bisect_right(sizes, positions, key=lambda size: config.longest(size, chat.length))
    if not limit:
        needed = config.longest(0, chat.length)
        raise UserError(
            f"replies and templates may take {needed} of the model's {positions} positions; lower --max-new-tokens"
        )

    @cache
    def overhead(roles: tuple[str, ...]) -> int:
        return chat.length([{"role": role, "content": "a"} for role in roles]) + 2 * len(roles)

    def bound(messages: Messages) -> int:
        """A token has at least one byte, so most problems need no tokenising to be known to fit."""
        if any(len(m) > 2 or m["role"] == "tool" for m in messages):  # tools or a prefill, which the bound would miss
            return limit + 1
        return overhead(tuple(m["role"] for m in messages)) + sum(len(m["content"].encode()) for m in messages)

    def fitting(problems: Sequence[Problem], split: str) -> list[Problem]:
        bounds = [(problem, bound(problem.messages)) for problem in problems]
        exact = iter(chat.lengths([problem.messages for problem, most in bounds if most > limit]))
        sized = [(problem, most if most <= limit else next(exact)) for problem, most in bounds]
        measured = [(problem, size) for problem, size in sized if size <= limit]
        if problems and not measured:
            raise UserError(
                f"every {split} problem is over {limit} tokens; see --max-prompt-tokens and --max-new-tokens"
            )
        if len(measured) < len(problems):
            dropped[f"{split} problems over {limit} tokens"] = len(problems) - len(measured)
        kept_sizes.extend(size for _, size in measured)
        return [problem for problem, _ in measured]

    dropped, kept_sizes = dict(task.dropped), [1]
    train, test = fitting(task.train, "training"), fitting(task.test, "evaluation")
    task = replace(task, train=train, test=test, dropped=dropped, too_long=len(task.test) - len(test))
    return task, config.longest(max(kept_sizes), chat.length)
