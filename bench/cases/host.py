"""What the host does while a GPU would wait: a step, a lookup in the KV cache, and the check of the prompts."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
from transformers import AutoTokenizer

from bench.inputs import random_reward, texts
from bench.lines import HOST_SECONDS
from bench.ours import Ours
from bench.sheet import OURS, Figure, Sheet
from bench.stubbed import stubbed_binac
from bench.timing import Stopwatch, repeats
from binac_fast.engine.kv_cache import PrefixCache
from binac_fast.engine.path import TokenPath
from binac_fast.problem import Messages, Problem
from binac_fast.tasks import Task
from binac_fast.trainer.assembly import assemble

LOOKUPS = 1000


def measure(sheet: Sheet, model: str) -> None:
    sizes, tokenizer = sheet.work.host, AutoTokenizer.from_pretrained(model)
    trees, threads = sizes.trees, torch.get_num_threads()
    ids = tokenizer(texts(sheet, 2000), add_special_tokens=False)["input_ids"]
    text, rng = [token for row in ids for token in row], np.random.default_rng(0)

    def prompts(count: int, tokens: int) -> list[Messages]:
        starts = rng.integers(len(text) - tokens, size=count).tolist()
        return [[{"role": "user", "content": tokenizer.decode(text[start : start + tokens])}] for start in starts]

    def step(count: int) -> Figure:
        """No prompt comes twice."""
        budgets = {"cache_tokens": 1 << 20, "micro_batch_tokens": 16_384, "decode_rows": 256}
        fresh = prompts(4 * count, trees.prompt)
        with stubbed_binac(replace(trees, count=count), fresh, text, tokenizer, **budgets) as (ours, _):
            first = _processor_seconds(ours.step)
            more = [_processor_seconds(ours.step) for _ in range(min(repeats(sheet.work, first), 3))]
            return sheet.enter(f"{OURS}, processor time for {count} problems", min([first, *more]))

    torch.set_num_threads(1)  # idle threads spin, which counts as processor time
    try:
        usual, tenfold = step(trees.count), step(10 * trees.count)
    finally:
        torch.set_num_threads(threads)
    sheet.line("host.step", usual.value, Figure("limit", HOST_SECONDS))
    sheet.line("host.tenfold", tenfold.value, Figure("linear", 10 * usual.value))

    ours = Ours.binac(sheet.work, model, prompts(1, trees.prompt), max_prompt_tokens=4 * trees.prompt)
    few, many = (_lookup(sheet, entries) for entries in (sizes.entries // 100, sizes.entries))
    sheet.line("host.lookup", many.value, few)
    _start_up(sheet, ours, prompts(sizes.prompts, 3 * trees.prompt), tokenizer)


def _processor_seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def _lookup(sheet: Sheet, entries: int) -> Figure:
    """Time the lookup of a cached path of 1,024 tokens, whose first half seven others share."""
    cache, rng = PrefixCache(lambda _: [], 1024 * entries), np.random.default_rng(0)
    halves = rng.integers(1 << 16, size=(2 * entries, 512))
    paths = [TokenPath(np.concatenate([halves[entries + index // 8], halves[index]])) for index in range(entries)]

    def look_up(paths: list[TokenPath]) -> None:
        for path in paths:
            cache.release(cache.acquire(path))

    look_up(paths)
    watch = Stopwatch(sheet.work, partial(look_up, list(islice(cycle(paths), LOOKUPS)))).start().repeat()
    return sheet.enter(f"{OURS}, a lookup among {entries:,} paths", watch.seconds / LOOKUPS)


def _start_up(sheet: Sheet, ours: Ours, prompts: list[Messages], tokenizer: AutoTokenizer) -> None:
    """What the prompts add to a run's start, beside the tokenizer's own batched call on the same conversations."""

    def start(count: int) -> None:
        task = Task(list(map(Problem, prompts[:count])), [], random_reward)
        assemble(ours.assembly.config, task, ours.assembly.world, {}).close()

    once = replace(sheet.work, seconds=0.0)
    bare, full = (Stopwatch(once, partial(start, count)).start().seconds for count in (1, len(prompts)))
    sheet.enter(f"{OURS}, starting with one prompt", bare)
    sheet.enter(f"{OURS}, starting with {len(prompts):,} prompts", full)
    peer = Stopwatch(once, partial(tokenizer.apply_chat_template, prompts, add_generation_prompt=True)).start()
    sheet.line("host.start", full, sheet.enter("`apply_chat_template`, and our start with one", bare + peer.seconds))
