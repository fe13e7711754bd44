"""Feedback that the critic did not write, which stays varied however sure the critic becomes."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace

from binac_fast.problem import Messages
from binac_fast.rollout import RolloutContext
from binac_fast.types import Completion, Example, SamplingParams


async def explore(
    request: Messages, diagnostics: str, params: SamplingParams, count: int, answer: Completion, ctx: RolloutContext
) -> list[Completion]:
    """Return `count` feedbacks on the answer. The base model writes them, but half may quote the diagnostics."""
    words = diagnostics.split() if diagnostics.strip() in request[-1]["content"] else []  # only what the critic reads
    starts = ctx.rng().integers(len(words), size=count // 2).tolist() if words else []
    quotes = [ctx.write(request, _fitting(words[start:], params.max_tokens, ctx), None, "feedback") for start in starts]
    written = await ctx.generate(request, None, params, count - len(quotes), role="feedback", parent=answer)
    return written + [replace(quote, parent=answer) for quote in quotes]


def discoveries(feedbacks: Sequence[Example], ctx: RolloutContext) -> list[Example]:
    """Those of `explore`'s feedbacks that scored above their siblings, for the critic to imitate."""
    return [
        replace(e, completion=ctx.move(e.completion, e.completion.messages))
        for e in feedbacks
        if e.completion.adapter is None and e.advantage() > 0
    ]


def _fitting(words: Sequence[str], max_tokens: int, ctx: RolloutContext) -> str:
    """As many of the first words as fit into a reply, beside its end token. A first word that is too long is cut."""
    limit = max(max_tokens - 1, 1)
    counts = range(1, min(len(words), limit) + 1)
    fitting = bisect(counts, limit, key=lambda count: ctx.length(" ".join(words[:count])))
    return " ".join(words[:fitting]) or ctx.shorten(words[0], limit)
