"""Sampling at temperature 1. Ours keeps its adapter live; the peers run at the cost of a merged one."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from bench.floors import Work
from bench.inputs import prompts
from bench.lines import SMALL_BATCHES
from bench.machine import bandwidth, rollout_floor
from bench.ours import Ours
from bench.peers.models import load_base, with_adapters
from bench.sheet import OURS, Sheet
from bench.timing import release_memory
from bench.workloads import Rollouts, Workload
from binac_fast.engine.request import gap_limit
from binac_fast.model.chat import Context
from binac_fast.model.runtime import default_dtype
from binac_kernels import pack_forest

GREEDY_TOKENS = 16
LONGEST_QUESTION = 256  # tokens, of GSM8K's
Rows = Sequence[Sequence[int]]
Generate = Callable[[Rows, int, int, float], Rows]  # (prompts, replies to each, tokens, temperature) -> replies


def measure(sheet: Sheet, model: str) -> None:
    """Prefill and decode, beside transformers' `generate`."""
    work = sheet.work
    conversations, prompt_tokens = prompts(sheet, model)
    ours = Ours.grpo(work, model, conversations)
    contexts = list(map(ours.engine.chat.encode, conversations))
    seconds = _time_ours(sheet, ours, contexts, ours.engine.cache.clear)
    sheet.line("sampling.floor", seconds, rollout_floor(sheet, ours.engine.decoder.spec, prompt_tokens, update=False))

    merged = with_adapters(load_base(work, model, sheet.note), ["actor"]).merge_and_unload().eval()
    settings = {f"{kind} cache": partial(_generate, work, merged, kind) for kind in ("dynamic", "static")}
    _beside(sheet, "transformers", settings, seconds, ours, contexts, "actor")


def measure_vllm(sheet: Sheet, model: str) -> None:
    """Prefill and decode beside vLLM's CPU back end, which has no adapter to apply."""
    work, (conversations, _) = sheet.work, prompts(sheet, model)
    ours = Ours.grpo(work, model, conversations)
    contexts = list(map(ours.engine.chat.encode, conversations))
    seconds = _time_ours(sheet, ours, contexts, ours.engine.cache.clear)
    server = cache(partial(_start_vllm, work, model))

    def generate(*request: Any) -> Rows:
        server().reset_prefix_cache()
        return _vllm(server, *request)

    _beside(sheet, "vLLM", {"no adapter": generate}, seconds, ours, contexts, None)


def measure_decode(sheet: Sheet, model: str) -> None:
    """Decode alone: on both sides the prompts are already in the prefix cache."""
    work = sheet.work
    conversations, prompt_tokens = prompts(sheet, model)
    ours = Ours.grpo(work, model, conversations)
    contexts = list(map(ours.engine.chat.encode, conversations))
    seconds = _time_ours(sheet, ours, contexts, partial(_cache_prompts, ours, contexts))
    traffic = Work(ours.engine.decoder.spec).decode_bytes(work.rollouts, prompt_tokens, work.dtype.itemsize)
    sheet.line("decode.floor", seconds, sheet.enter("floor", traffic / bandwidth(sheet)))
    server = cache(partial(_start_vllm, work, model))  # started by the first call, which is never the fastest
    _beside(sheet, "vLLM", {"no adapter": partial(_vllm, server)}, seconds, ours, contexts, None)


def measure_small_batches(sheet: Sheet, model: str) -> None:
    """Decode on a CPU with a prompt for each row, in both precisions. The lines are those of the default one."""
    work, default = sheet.work, default_dtype("cpu")
    conversations, rate = prompts(sheet, model, max(SMALL_BATCHES))[0], bandwidth(sheet)
    tokens = work.rollouts.reply // 2
    sheet.note(f"{tokens} tokens a row; the default precision here is {default}")

    def decode(ours: Ours, precision: str, rows: int) -> None:
        batch = list(map(ours.engine.chat.encode, conversations[:rows]))
        sample, prefill = partial(ours.sample, batch, "actor", tokens, 1.0), partial(_cache_prompts, ours, batch)
        watch = sheet.time(f"{OURS}, {precision}, batch {rows}", sample, prefill)
        sampled = sum(len(reply.ids) for reply in watch.result)
        sheet.require(f"tokens sampled in {precision} at batch {rows}", abs(sampled - rows * tokens), 0)
        shared = len(pack_forest([reply.context.ids for reply in watch.result]))
        itemsize = ours.engine.decoder.runtime.dtype.itemsize
        traffic = Work(ours.engine.decoder.spec).decode_bytes(Rollouts(rows, 1, None, tokens), shared, itemsize)
        floor = sheet.enter(f"floor, {precision}, batch {rows}", traffic / rate)
        if precision == default:
            sheet.line(f"{sheet.record.case}.{rows}", watch.seconds, floor)

    for precision in ("float32", "bfloat16"):
        ours = Ours.grpo(replace(work, precision=precision), model, conversations)
        for rows in SMALL_BATCHES:
            decode(ours, precision, rows)
        del ours
        release_memory(work)


def _cache_prompts(ours: Ours, contexts: list[Context]) -> None:
    ours.engine.cache.clear()
    ours.sample(contexts, "actor", 1, 1.0)


def _time_ours(sheet: Sheet, ours: Ours, contexts: list[Context], setup: Callable[[], None]) -> float:
    sizes = sheet.work.rollouts
    each = [context for context in contexts for _ in range(sizes.group)]
    watch = sheet.time(OURS, partial(ours.sample, each, "actor", sizes.reply, 1.0), setup)
    _check_lengths(sheet, OURS, [reply.ids for reply in watch.result])
    return watch.seconds


def _beside(
    sheet: Sheet,
    peer: str,
    settings: Mapping[str, Generate],
    seconds: float,
    ours: Ours,
    contexts: list[Context],
    adapter: str | None,
) -> None:
    sizes, ids = sheet.work.rollouts, [context.ids for context in contexts]
    calls = {name: partial(generate, ids, sizes.group, sizes.reply, 1.0) for name, generate in settings.items()}
    best = sheet.best(peer, calls, partial(_check_lengths, sheet))
    sheet.line(f"{sheet.record.case}.peer", seconds, best)
    if best:
        theirs = next(iter(settings.values()))(ids, 1, GREEDY_TOKENS, 0.0)
        loss = greedy_loss(ours, contexts, adapter, theirs)
        sheet.require(f"greedy tokens of {peer}", loss, gap_limit(sheet.work.dtype))


def _check_lengths(sheet: Sheet, name: str, replies: Rows) -> None:
    sizes = sheet.work.rollouts
    sheet.require(f"tokens sampled by {name}", abs(sum(map(len, replies)) - sizes.rows * sizes.reply), 0)


def greedy_loss(ours: Ours, contexts: list[Context], adapter: str | None, theirs: Rows) -> float:
    """0 if the greedy tokens are the same. Where they first differ, the gap in log-prob: rounding may break a tie."""
    loss = 0.0
    for reply, ids in zip(ours.sample(contexts, adapter, GREEDY_TOKENS, 0.0), theirs, strict=True):
        differing = [index for index, pair in enumerate(zip(reply.ids, ids, strict=True)) if pair[0] != pair[1]]
        if differing:
            own, other = ours.score([reply, replace(reply, ids=ids)], adapter)
            loss = max(loss, abs(own[differing[0]] - other[differing[0]]))
    return loss


def _generate(work: Workload, model: Any, kind: str, ids: Rows, group: int, tokens: int, temperature: float) -> Rows:
    """On a GPU, transformers compiles the decode step of a static cache."""
    padded = pad_sequence(list(map(torch.tensor, ids)), True, -1, padding_side="left").to(work.device)
    drawing = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    out = model.generate(
        padded.clamp(min=0),
        attention_mask=(padded >= 0).long(),
        max_new_tokens=tokens,
        num_return_sequences=group,
        eos_token_id=model.config.vocab_size,  # no token has this id
        pad_token_id=0,
        cache_implementation=kind,
        **drawing,
    )
    return out[:, padded.shape[1] :].tolist()


def _start_vllm(work: Workload, model: str) -> Any:
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    from vllm import LLM

    sizes = work.rollouts
    longest = (sizes.prompt or LONGEST_QUESTION) + max(sizes.reply, GREEDY_TOKENS) + 1
    options = {"max_model_len": longest, "max_num_seqs": sizes.rows, "gpu_memory_utilization": 0.3}
    options |= {} if work.cuda else {"block_size": 32}  # its 128 tokens would keep siblings from sharing a prompt
    return LLM(model, dtype=work.precision, enable_prefix_caching=True, **options)


def _vllm(server: Callable[[], Any], ids: Rows, group: int, tokens: int, temperature: float) -> Rows:
    from vllm import SamplingParams

    options = SamplingParams(n=group, temperature=temperature, max_tokens=tokens, ignore_eos=True, detokenize=False)
    outputs = server().generate([{"prompt_token_ids": list(row)} for row in ids], options, use_tqdm=False)
    return [list(reply.token_ids) for output in outputs for reply in output.outputs]
