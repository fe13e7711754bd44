"""Which attempts are critiqued in training, and the score, baseline and weight of each reply in the tree."""

import asyncio
import math
from collections.abc import Mapping, Sequence

from binac_fast.methods.binac.config import BinacConfig
from binac_fast.methods.binac.prompts import NO_FEEDBACK, bare_request, revision_request
from binac_fast.methods.groups import (
    Scores,
    groups,
    is_right,
    known,
    leave_one_out,
    mean,
    repeat,
    reward_metrics,
    rewards,
)
from binac_fast.problem import Problem
from binac_fast.rollout import RolloutContext
from binac_fast.types import Completion, Example, Tree


def choose(config: BinacConfig, attempts: Sequence[Completion], ctx: RolloutContext) -> dict[Completion, float]:
    """Under --critique-on unsolved: the attempts to critique, in order, each with the chance that it had."""
    draws = ctx.rng().random(len(attempts))
    if _solved(attempts):
        chance = config.critique_share
        return {attempt: chance for attempt, draw in zip(attempts, draws, strict=True) if draw < chance}
    chosen = sorted(draws.argsort()[: config.max_critiqued])
    return {attempts[index]: len(chosen) / len(attempts) for index in chosen}


async def score(config: BinacConfig, tree: Tree, chances: Mapping[Completion, float], ctx: RolloutContext) -> None:
    """Give the tree its examples and metrics. `chances` has the attempts that were critiqued."""
    i, j, k = config.group_size, config.feedbacks, config.revisions
    attempts, feedbacks, revisions = (_of_role(tree, role) for role in ("attempt", "feedback", "revision"))
    first, final = rewards(attempts), rewards(revisions)
    pairs = zip(repeat(chances, j * k), revisions, strict=True)
    utilities = await asyncio.gather(*(_utility(config, tree.problem, *pair, ctx) for pair in pairs))
    tree.metrics = reward_metrics(revisions, j * k) | {"attempt_reward": known(first), "utility": utilities}
    if config.critique_on == "all":
        # The utility stays out of the attempt's score, or the actor would be paid for failing first.
        first = [_add(own, mean(below)) for own, below in zip(first, groups(final, j * k), strict=True)]
    else:
        # So do its revisions here: only some attempts have any, and 1 / chance times their mean would drown R(y0).
        tree.metrics["frac_unsolved"] = [float(not _solved(attempts))]
        tree.metrics["frac_critiqued"] = [float(attempt in chances) for attempt in attempts]
    divisors = [i * chance for chance in chances.values()]
    tree.examples = _examples(config, attempts, first, i, [1])
    if config.critic != "diagnostics":
        scores = [_critic_score(config, below) for below in groups(final, k)]
        tree.examples += _examples(config, feedbacks, scores, j, divisors)
    tree.examples += _examples(config, revisions, final, j * k, divisors, utilities)


def distilled(config: BinacConfig, tree: Tree, ctx: RolloutContext) -> list[Example]:
    """The revisions as answers to the bare problem, against the attempts' mean reward."""
    if not config.distill_weight or (baseline := mean(rewards(_of_role(tree, "attempt")))) is None:
        return []
    return [
        Example(
            ctx.move(turn, bare_request(tree.problem, turn)),
            e.reward,
            baseline,
            weight=config.distill_weight * e.weight,
        )
        for e in tree.examples
        if (turn := e.completion).role == "revision"
    ]


def _solved(attempts: Sequence[Completion]) -> bool:
    """An attempt without a verdict solves nothing. Every attempt is asked, as `is_right` refuses an unclear one."""
    return True in [is_right(attempt) for attempt in attempts]


def _of_role(tree: Tree, role: str) -> list[Completion]:
    return [turn for turn in tree.turns if turn.role == role]


async def _utility(
    config: BinacConfig, problem: Problem, attempt: Completion, revision: Completion, ctx: RolloutContext
) -> float:
    """U(f, a): the revision's change in reward, under `influence` as far as the feedback caused it."""
    if not config.utility_weight or config.actor == "frozen" or attempt.reward is None or revision.reward is None:
        return 0.0
    gain = revision.reward - attempt.reward
    if config.utility == "gain" or not gain:
        return gain
    unadvised = revision_request(config, problem, attempt, NO_FEEDBACK, ctx)
    if unadvised == revision.messages:
        return 0.0
    logp = await ctx.logprobs(ctx.move(revision, unadvised), "actor")
    lift = sum(revision.logp or ()) - sum(logp)
    return gain * math.tanh(max(0.0, lift) / math.sqrt(len(logp)))


def _critic_score(config: BinacConfig, revised: Scores) -> float | None:
    """Q + λ·(Q − Q*): the best revision stands in for the actor's best response."""
    q = mean(revised)
    return None if q is None else q + config.utility_weight * (q - max(known(revised)))


def _examples(
    config: BinacConfig,
    turns: Sequence[Completion],
    scores: Scores,
    siblings: int,
    divisors: Sequence[float],
    utilities: Sequence[float] = (),
) -> list[Example]:
    """The turns are groups of siblings, and the weights of a group add up to 1 over its divisor."""
    utilities = utilities or [0.0] * len(turns)
    totals = [_add(s, config.utility_weight * u) for s, u in zip(scores, utilities, strict=True)]
    rows = zip(turns, scores, leave_one_out(totals, siblings), utilities, repeat(divisors, siblings), strict=True)
    return [
        Example(turn, own, baseline, utility, 1 / (divisor * siblings))
        for turn, own, baseline, utility, divisor in rows
        if own is not None and baseline is not None
    ]


def _add(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a + b
