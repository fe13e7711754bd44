"""A critique's first word is its verdict. That word's odds are the critic's confidence, and shortening keeps it."""

import asyncio
import re
import statistics
from collections.abc import Sequence
from dataclasses import replace

from binac_fast.methods.groups import groups
from binac_fast.problem import Messages
from binac_fast.rollout import RolloutContext

WORDS = {True: "Good", False: "Bad"}
VERDICT = re.compile(r"\W*(?:verdict\W+)?(good|bad)\b[\s.,:;!*\"]*", re.IGNORECASE)


def read_verdict(critique: str) -> tuple[bool | None, str]:
    """The verdict, if there is one, and the rest of the text."""
    match = VERDICT.match(critique)
    return (match[1].lower() == "good", critique[match.end() :]) if match else (None, critique)


def with_verdict(good: bool, account: str) -> str:
    return f"{WORDS[good]}. {account}".strip()


async def log_odds(ctx: RolloutContext, requests: Sequence[Messages]) -> list[float]:
    """For each request, the log-odds that the critic opens with Good and not with Bad."""
    written = [ctx.write(request, word, "critic") for request in requests for word in WORDS.values()]
    openings = [replace(reply, ids=reply.ids[:-1]) for reply in written]  # without the end-of-turn token
    logp = await asyncio.gather(*(ctx.logprobs(opening, "critic") for opening in openings))
    return [sum(good) - sum(bad) for good, bad in groups(logp, 2)]


def verdict_metrics(odds: Sequence[float], wins: Sequence[bool]) -> dict[str, list[float]]:
    """A critic that ignores its input has an AUC of 0.5, and two recalls that sum to 1."""
    won = [value for value, win in zip(odds, wins, strict=True) if win]
    lost = [value for value, win in zip(odds, wins, strict=True) if not win]
    return {
        "verdict/auc": [statistics.fmean((a > b) + (a == b) / 2 for b in lost) for a in won if lost],
        "verdict/win_recall": [float(value > 0) for value in won],
        "verdict/loss_recall": [float(value <= 0) for value in lost],
    }
