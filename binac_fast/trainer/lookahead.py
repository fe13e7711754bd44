"""Starting later steps' rollouts beside this step's, under --max-staleness.

All of step s is sampled by the weights after step s − 1 − staleness. So what it samples does not depend on when it
runs, and a checkpoint needs no unfinished rollout: only the last few weights.

Problems are taken from the data's order as they are needed. So a step's further draws lie behind the first problems of
the steps that started beside it, whose places a checkpoint holds.
"""

from collections.abc import Mapping

from torch import Tensor

from binac_fast.data.order import draw
from binac_fast.model.lora import Adapter
from binac_fast.problem import Problem
from binac_fast.runs.state import Progress
from binac_fast.trainer.assembly import Assembly
from binac_fast.trainer.rollouts import Rollouts


class Lookahead:
    def __init__(self, assembly: Assembly) -> None:
        self._assembly, self._adapters, self._depth = assembly, assembly.engine.adapters, assembly.config.max_staleness
        self._started: dict[int, Rollouts] = {}
        self.reserved: list[int] = []  # where the problems of each later step begin in the data's order
        self._free = 0  # the first place in that order that no step has claimed
        self._oldest = 0  # the step of the oldest weights at hand
        # The weights of 1, 2, ... steps ago, for the checkpoint. Before the first step they are the starting ones.
        self.earlier: dict[str, Tensor] = {
            _key(name, age): adapter.weights.clone()
            for name, adapter in self._adapters.items()
            for age in range(1, self._depth + 1)
        }

    def staleness(self, step: int) -> int:
        """Return by how many steps the weights that sample this step lag behind the present ones."""
        return min(self._depth, step - 1 - max(self._assembly.method.follows(step), self._oldest))

    def start_step(self, progress: Progress) -> Rollouts:
        """Return the next step's rollouts, and start those of each later step whose weights exist already.

        Nothing is sampled here. The later steps advance while the caller runs the rollouts that it gets.
        """
        config, step = self._assembly.config, progress.step + 1
        self._oldest = progress.oldest_weights
        places = list(progress.reserved)
        self._free = progress.drawn + len(places) * config.problems
        while len(places) <= self._depth:  # also beyond --steps, which a resume may raise
            places.append(self._take(config.problems))
        for later in range(step, min(step + self._depth, config.steps) + 1):
            age = self.staleness(later) - (later - step)
            if later not in self._started and age >= 0:
                problems = self._draw(places[later - step], config.problems)
                self._started[later] = Rollouts(self._assembly, problems, "train", later, self._weights(age))
        self.reserved = places[1:]
        return self._started.pop(step)

    def draw_further(self, count: int) -> list[Problem]:
        """Return more problems for the present step, from behind those that are reserved for later steps."""
        return self._draw(self._take(count), count)

    def remember_weights(self) -> None:
        """Age the earlier weights by one step, and keep the present ones. Call this just before they are updated."""
        for name, adapter in self._adapters.items():
            for age in range(self._depth, 0, -1):
                self.earlier[_key(name, age)].copy_(self.earlier.get(_key(name, age - 1), adapter.weights))

    def _take(self, count: int) -> int:
        """Claim the next `count` problems of the data's order, and return the place of the first."""
        self._free += count
        return self._free - count

    def _draw(self, place: int, count: int) -> list[Problem]:
        return draw(self._assembly.task.train, self._assembly.config.seed, place, count)

    def _weights(self, age: int) -> Mapping[str, Adapter]:
        if not self._depth:
            return self._adapters
        return {name: adapter.snapshot(self.earlier.get(_key(name, age))) for name, adapter in self._adapters.items()}


def _key(adapter: str, age: int) -> str:
    return f"{adapter}.earlier_{age}"
