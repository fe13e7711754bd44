"""`python -m study.screen`: does a checker's message help the untrained model more than a blind second try?"""

import argparse
import asyncio
import json
import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from binac_fast.cli import exit_status
from binac_fast.config import flag
from binac_fast.engine.ranks import join_world
from binac_fast.errors import UserError
from binac_fast.methods.binac.method import Binac
from binac_fast.methods.binac.prompts import NO_FEEDBACK, revision_request
from binac_fast.methods.groups import is_right
from binac_fast.problem import Messages, Problem
from binac_fast.rollout import RolloutContext
from binac_fast.runs.files import write_bytes, writing
from binac_fast.runs.records import Line
from binac_fast.runs.settings import given_settings
from binac_fast.runs.start import fresh
from binac_fast.trainer.assembly import assemble, prepare, read_task
from binac_fast.trainer.evaluation import Z, interval
from binac_fast.trainer.rollouts import Rollouts
from binac_fast.types import SamplingParams, Tree
from study.flags import parse_with_settings
from study.tables import table

DEFAULTS = {"eval_split": "validation", "eval_size": 300, "group_size": 8}
CONTEXTS = {"hidden": "problem", "shown": "attempt"}  # the attempt, and the --revision-context that makes it so
ADVICE = ("message", "again", "swapped")
HEADINGS = {
    "message": "Its message",
    "again": f'"{NO_FEEDBACK}"',
    "fresh": "A fresh attempt",
    "swapped": "Another's message",
}
BLIND = ("again", "fresh")  # a small model may only repeat "Try again.", so that alone would be too easy to beat

Tries = Mapping[str, Mapping[str, bool]]  # whether a second try was right, by context and kind


@dataclass(frozen=True)
class Screening:
    groups: list[list[bool]]  # each problem's graded attempts
    tries: list[Tries]  # for each problem whose first attempt was wrong
    samples: Sequence[Line] = ()


class Screen(Binac):
    """Bi-NAC's prompts at the training temperature, with the checker's message in the feedback's place."""

    async def rollout(self, problem: Problem, ctx: RolloutContext) -> Tree:
        attempts = await ctx.generate(problem.messages, self._actor, self._params, self.config.group_size)
        await ctx.grade(problem, attempts, urgent=True)
        if is_right(attempts[0]) is False:
            await self.diagnose(problem, attempts[:1], ctx)
        return Tree(problem, attempts)

    async def retry(self, trees: Sequence[Tree], ctx: RolloutContext) -> Screening:
        """A problem counts only if all its second tries were graded, so that the comparisons are paired."""
        failed = [tree for tree in trees if is_right(tree.turns[0]) is False]
        if len(failed) < 2:
            raise UserError(f"{len(failed)} of {len(trees)} first attempts were graded as wrong, too few to try again")
        messages = [tree.turns[0].diagnostics for tree in failed]
        if not any(messages):
            raise UserError("the checker had no message for any wrong attempt")

        async def tries(tree: Tree, own: str, other: str) -> Tries | None:
            texts = dict(zip(ADVICE, (own or NO_FEEDBACK, NO_FEEDBACK, other or NO_FEEDBACK), strict=True))
            requests = {f"{c}_{a}": self._request(tree, c, texts[a], ctx) for c in CONTEXTS for a in ADVICE}
            requests["fresh"] = tree.problem.messages
            sampled = (
                ctx.generate(request, self._actor, self._params, role=role, parent=tree.turns[0])
                for role, request in requests.items()
            )
            replies = [reply for (reply,) in await asyncio.gather(*sampled)]
            await ctx.grade(tree.problem, replies)
            tree.turns += replies
            verdicts = {reply.role: is_right(reply) for reply in replies}
            if None in verdicts.values():
                return None
            return {c: {k: bool(verdicts[f"{c}_{k}" if k in ADVICE else k]) for k in HEADINGS} for c in CONTEXTS}

        found = await asyncio.gather(*map(tries, failed, messages, [*messages[1:], messages[0]]))
        if not any(found):
            raise UserError("no problem had all its second tries graded")
        groups = [[is_right(turn) for turn in tree.turns if turn.role == "attempt"] for tree in trees]
        graded = [[right for right in group if right is not None] for group in groups]
        return Screening([group for group in graded if group], [each for each in found if each])

    def _request(self, tree: Tree, context: str, text: str, ctx: RolloutContext) -> Messages:
        config = self.config.model_copy(update={"revision_context": CONTEXTS[context]})
        return revision_request(config, tree.problem, tree.turns[0], text, ctx)

    @property
    def _actor(self) -> str | None:
        return "actor" if self.config.init_adapter else None

    @property
    def _params(self) -> SamplingParams:
        config = self.config
        return SamplingParams(config.max_new_tokens, config.temperature, top_k=config.top_k, top_p=config.top_p)


def screen(settings: Mapping[str, Any]) -> Screening:
    if settings.get("method", "binac") != "binac":
        raise UserError("the screen uses Bi-NAC's prompts, and takes no other --method")
    # These two give a message its whole length, and size the cache for the longest conversation.
    start = fresh(DEFAULTS | dict(settings) | {"critic": "diagnostics", "revision_context": "attempt"})
    config, world = start.config, join_world(start.config.device)
    if world.size > 1:
        raise UserError("the screen runs in one process; start it without torchrun")
    task = read_task(config, training=False)
    if len(task.test) < 2:
        raise UserError("the screen needs at least 2 problems; see --eval-size")
    grading = prepare(config, task, start.adapters).grading
    if not grading.has_accuracy:
        raise UserError("the screen must know which replies are right; give --accuracy-reward")
    if not (grading.has_diagnostics or grading.asks_critiques or grading.gives_feedback(training=False)):
        raise UserError(
            "this task has no checker's message; if a --reward's feedback is also known at test time, "
            "give --reward-feedback always"
        )
    with closing(assemble(config, task, world, start.adapters)) as assembly:
        method = Screen(assembly.method.config, assembly.task, assembly.engine.chat.length)
        rollouts = Rollouts(replace(assembly, method=method), assembly.task.test, "eval", 0)
        return replace(rollouts.conclude(method.retry), samples=rollouts.report().samples)


def paired_interval(first: Sequence[bool], second: Sequence[bool]) -> tuple[float, float]:
    """Agresti and Min's 95% interval for the first share less the second: Wald's, with half a pair more a cell."""
    pairs, size = list(zip(first, second, strict=True)), len(first) + 2
    won, lost = pairs.count((True, False)) + 0.5, pairs.count((False, True)) + 0.5
    centre, spread = (won - lost) / size, Z * math.sqrt(won + lost - (won - lost) ** 2 / size) / size
    return max(-1.0, centre - spread), min(1.0, centre + spread)


def summary(found: Screening) -> str:
    groups, count = found.groups, len(found.tries)
    right, attempts = sum(map(sum, groups)), sum(map(len, groups))
    low, high = interval([sum(group) / len(group) for group in groups], max(map(len, groups)))
    rows, unclear = [], []
    for context in CONTEXTS:
        columns = {kind: [tries[context][kind] for tries in found.tries] for kind in HEADINGS}
        message = columns["message"]
        (least, most), blind = min((paired_interval(message, columns[kind]), columns[kind]) for kind in BLIND)
        gain = f"{(sum(message) - sum(blind)) / count:+.3f} ({least:+.3f} to {most:+.3f})"
        rows.append([context, *(str(sum(column)) for column in columns.values()), gain])
        unclear += [context] * (least <= 0)
    head = ["Attempt", *HEADINGS.values(), "Gain over the better blind try (95% interval)"]
    verdict = (
        f"The message does not clearly beat a blind second try with the attempt {' or '.join(unclear)}."
        if unclear
        else "The message beats a blind second try, with the attempt hidden and shown."
    )
    return (
        f"{right:,} of {attempts:,} attempts are right: {right / attempts:.1%} ({low:.1%} to {high:.1%}). "
        f"{sum(map(any, groups)):,} of {len(groups):,} problems have a right one.\n"
        f"Right second tries, at {count:,} problems whose first attempt was wrong:\n\n{table(head, rows)}\n\n{verdict}"
    )


def main(arguments: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _run(**_parse(arguments)))


def _parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    own = argparse.ArgumentParser(
        "python -m study.screen",
        usage="%(prog)s [flags]",
        description=__doc__,
        epilog="It takes the flags of `binac train`, such as --task, --model, --temperature and --revision-template. "
        f"Its own defaults: {' '.join(f'{flag(name)} {value}' for name, value in DEFAULTS.items())}.",
        allow_abbrev=False,
    )
    own.add_argument("--transcripts", type=Path, metavar="FILE.jsonl", help="write every reply there")
    return parse_with_settings(own, arguments)


def _run(transcripts: Path | None, config: str | None, **flags: Any) -> None:
    if transcripts and (transcripts.is_dir() or not transcripts.parent.is_dir()):
        raise UserError(f"--transcripts {transcripts} must name a file in a folder that exists")
    found = screen(given_settings(config, flags))
    print(summary(found))
    if transcripts:
        with writing(transcripts.parent):
            write_bytes(transcripts, "".join(json.dumps(line) + "\n" for line in found.samples).encode())


if __name__ == "__main__":
    sys.exit(main())
