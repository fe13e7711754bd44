"""The rollouts of one step, or of one part of an evaluation, from their start to their log lines."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar, get_args

from binac_fast.errors import UserError
from binac_fast.model.lora import Adapter
from binac_fast.problem import Problem
from binac_fast.rollout.context import Mode, RolloutContext
from binac_fast.rollout.jobs import Lane
from binac_fast.rollout.tallies import Counts
from binac_fast.runs.records import Columns, Line, merged, sample_lines, total
from binac_fast.trainer.assembly import Assembly
from binac_fast.types import Tree

T = TypeVar("T")
JOBS_A_STEP = 4  # a step's grading is cut into this many jobs, so that all but the last run beside decoding


class Report(NamedTuple):
    """What the rollouts of all ranks leave to be logged."""

    metrics: Columns
    reward_metrics: Columns  # what reward functions gave to `log_metric`
    samples: list[Line]
    counts: Counts
    errors: Counter[str]


class Rollouts:
    """One rollout for each of some problems. They advance while `run` is called on these or on any other rollouts."""

    def __init__(
        self,
        assembly: Assembly,
        problems: Sequence[Problem],
        mode: Mode,
        step: int,
        weights: Mapping[str, Adapter] | None = None,
        part: int = 0,
        first: int = 0,
    ) -> None:
        """`problems` are those of all ranks, and `first` is the number of the first in its step or evaluation."""
        self._assembly, self._stream, self._part = assembly, assembly.stream, part
        built_in = type(assembly.method).__module__.startswith("binac_fast.methods.")
        self.lane = Lane(step if mode == "train" else 0, 1, built_in)
        self.weights = weights or assembly.engine.adapters
        self.ctx = RolloutContext(self._stream, self.lane, assembly.grading, assembly.world, self.weights, mode, step)
        self._seed: tuple[int, ...] = assembly.config.seed, step, get_args(Mode).index(mode)
        self._first, self.problems = first, 0  # `problems` counts those of all ranks
        self._trees: list[Tree] = []
        self._goal: asyncio.Future[list[Tree]] | None = None
        self._measured = len(assembly.world.share(problems))  # how many trees have their metrics logged
        self._stream.forget()
        self.add(problems)

    def add(self, problems: Sequence[Problem]) -> None:
        """Start more rollouts after `run`. How many there are depends on rewards, so their metrics are not logged."""
        own = self._assembly.world.share(list(enumerate(problems, self._first + self.problems + 1)))
        self.problems += len(problems)
        self.lane.calls_a_job = max(len(own) // JOBS_A_STEP, 1)
        rollouts = {(*self._seed, number): self._assembly.method.rollout(problem, self.ctx) for number, problem in own}
        self._goal = self._stream.start(self.lane, rollouts)

    def run(self) -> list[Tree]:
        """Sample and grade until every rollout has ended, and return this rank's trees. Every rank calls this."""
        if self._goal is None:
            return self._trees
        self._trees, self._goal = self._trees + self._stream.finish(self.lane, self._goal), None
        if not all(isinstance(tree, Tree) and (tree.turns or self.ctx.training) for tree in self._trees):
            raise UserError(f"{type(self._assembly.method).__name__}.rollout must return a Tree with its turns")
        self._require_endpoints()
        return self._trees

    def conclude(self, function: Callable[[Sequence[Tree], RolloutContext], Coroutine[Any, Any, T]]) -> T:
        """Run a function of the finished trees, such as `Method.updates`. It samples from the present weights."""
        trees = self.run()
        self.ctx = self.ctx.with_adapters(self._assembly.engine.adapters)
        goal = self._stream.start(self.lane, {(*self._seed, 0, self._part + 1): function(trees, self.ctx)})
        (result,) = self._stream.finish(self.lane, goal)
        self._require_endpoints()
        return result

    def retire_weights(self) -> None:
        """Let the sampler free the frozen copies of the adapters that these rollouts were sampled from, if any."""
        engine = self._assembly.engine
        for name, adapter in self.weights.items():
            if adapter is not engine.adapters[name]:
                engine.sampler.retire(adapter)

    def report(self, prefix: str = "") -> Report:
        """Gather what is to be logged. `prefix` begins each sample's id. Every rank calls this."""
        ctx, world = self.ctx, self._assembly.world
        turns = [*chain.from_iterable(tree.turns for tree in self._trees), *ctx.turns]
        lines = sample_lines(turns, ctx.step, ctx.mode, f"{prefix}{world.rank}.")
        metrics = merged([*(tree.metrics for tree in self._trees[: self._measured]), ctx.metrics])
        gathered = world.gather((metrics, ctx.reward_metrics, lines, ctx.counts, ctx.errors))
        tables, logged, line_lists, counts, errors = zip(*gathered, strict=True)
        return Report(merged(tables), merged(logged), list(chain(*line_lists)), sum(counts, Counts()), total(errors))

    def _require_endpoints(self) -> None:
        """All ranks stop together if one of them has lost the judge's or the critic's server."""
        if outage := next(filter(None, self._assembly.world.gather(self._assembly.grading.outage)), None):
            raise UserError(outage)
