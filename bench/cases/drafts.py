"""Speculative decoding against none: on replies that repeat their tree, and on replies that repeat nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from bench.inputs import prompts
from bench.ours import Ours
from bench.sheet import OURS, Sheet
from bench.timing import Stopwatch, repeats
from binac_fast.config import Config
from binac_fast.model.loading import Pretrained
from binac_fast.model.runtime import default_dtype
from binac_fast.rollout.context import Mode
from binac_fast.trainer.rollouts import Rollouts
from binac_fast.types import Completion

PROBLEMS = 4
HOT = 3.0  # a temperature at which no reply repeats anything
DRAFT_TOKENS = Config.model_fields["draft_tokens"].default


def measure(sheet: Sheet, model: str) -> None:
    work = replace(sheet.work, precision=default_dtype(sheet.work.device))
    conversations, limit = prompts(sheet, model, PROBLEMS)[0], 4 * work.trees.attempt
    ours = Ours.binac(work, model, conversations, max_new_tokens=limit)
    context = ours.engine.chat.encode(conversations[0])
    _compare(sheet, ours, "useless", partial(ours.sample, [context], "actor", limit, HOT))
    if work.table == "gpu":  # whose model is random
        return
    ours.engine.chat.stop_ids = Pretrained(model).chat().stop_ids

    def turns(mode: Mode, together: int) -> list[Completion]:
        problems = ours.assembly.task.train
        parts = (problems[start : start + together] for start in range(0, len(problems), together))
        return [turn for part in parts for tree in Rollouts(ours.assembly, part, mode, 1).run() for turn in tree.turns]

    _compare(sheet, ours, "solve", partial(turns, "solve", 1))
    _compare(sheet, ours, "trees", partial(turns, "train", PROBLEMS))


def _compare(sheet: Sheet, ours: Ours, name: str, sample: Callable[[], Sequence[Completion]]) -> None:
    """The sides take turns, since they may differ by less than the machine drifts."""
    spent, starts, passes = ours.assembly.stream.spent, [], {}

    def prepare(tokens: int) -> None:
        ours.engine.cache.clear()
        ours.engine.sampler.batches.draft_tokens = tokens
        starts.append(spent.passes)

    watches = {tokens: Stopwatch(sheet.work, sample, partial(prepare, tokens)) for tokens in (0, DRAFT_TOKENS)}
    plain, drafted = watches.values()
    for tokens, watch in watches.items():
        watch.start()
        passes[tokens] = spent.passes - starts[-1]
    for _ in range(repeats(sheet.work, plain.seconds)):
        plain.start()
        drafted.start()
    if passes[0]:
        sheet.note(f"{name}: {passes[DRAFT_TOKENS]:,} decode passes with drafts, {passes[0]:,} without")
    if not sheet.work.cuda:
        changed = sum(one.ids != other.ids for one, other in zip(plain.result, drafted.result, strict=True))
        sheet.require(f"replies that drafts change, {name}", changed, 0)
    sheet.enter(f"{OURS}, {name}", drafted.seconds)
    sheet.line(f"drafts.{name}", drafted.seconds, sheet.enter(f"{OURS}, {name}, no drafts", plain.seconds))
