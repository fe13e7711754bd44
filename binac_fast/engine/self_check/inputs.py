"""Random inputs in a model's shapes, on which the kernels are checked and timed."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from binac_fast.model.backends import choose_backend
from binac_fast.model.decoder import Pool
from binac_fast.model.families import ModelSpec
from binac_fast.model.runtime import Runtime
from binac_kernels import Forest, TreeLayout, pack_forest, tree_layout
from binac_kernels.attention.tiles import chip

LONGEST_REPLY = 1035
LEAST_ROWS = 11


@dataclass(frozen=True)
class Workload:
    """What a run's kernels are specialised for, and how many tokens they are tried on."""

    spec: ModelSpec
    rank: int
    adapters: int  # how many the bank holds
    tokens: int

    @classmethod
    def filling(cls, device: torch.device, spec: ModelSpec, rank: int, adapters: int) -> "Workload":
        """Return a workload that gives each multiprocessor as many tokens as a real update does.

        The kernels' loops then run as long as in training. The last tile is only partly full.
        """
        multiprocessors = chip(device).multiprocessors if device.type == "cuda" else 2
        return cls(spec, rank, adapters, 64 * multiprocessors + 11)

    @property
    def rows(self) -> int:
        """The number of rows in a decode pass."""
        return max(LEAST_ROWS, self.tokens // 128)

    @property
    def reply(self) -> int:
        return min(self.tokens, LONGEST_REPLY)

    @property
    def context(self) -> int:
        return self.reply // 2 + 1

    @property
    def windows(self) -> list[int | None]:
        """Each kind of attention that the model has. A long window is shortened, so that it hides some keys."""
        return list(dict.fromkeys(window and min(window, 3 * self.reply // 4) for window in self.spec.windows))


class Tree(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    layout: TreeLayout
    pool: Pool | None


class Inputs:
    """Draws random inputs. Any two instances draw the same numbers in any precision, as bf16 holds them exactly."""

    def __init__(self, work: Workload, runtime: Runtime) -> None:
        self.work, self.spec, self.runtime = work, work.spec, runtime
        self.backend = choose_backend(work.spec, runtime)
        self.generator = torch.Generator(runtime.device).manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        noise = torch.randn(shape, generator=self.generator, device=self.runtime.device)
        return noise.bfloat16().to(self.runtime.dtype)

    def tree(self, cached: bool) -> Tree:
        """Return inputs for `tree_attention`: replies to one context, which lies in the pool if it is `cached`."""
        spec, forest = self.spec, self._forest()
        live = forest.positions >= cached * self.work.context
        layout = tree_layout(forest, live, torch.arange(len(forest)), device=self.runtime.device)
        q, k, v = (self.random(int(live.sum()), n, spec.head_size) for n in (spec.heads, spec.kv_heads, spec.kv_heads))
        return Tree(q, k, v, layout, self._pool(self.work.context) if cached else None)

    def decode(self) -> tuple[Tensor, Pool, Tensor, Tensor, Tensor]:
        """Return inputs for `decode_attention`: rows of unequal lengths, of which every eight share a context."""
        work, spec = self.work, self.spec
        rows, width = max(3, work.tokens // 128), work.context + work.reply
        table = torch.arange(rows * width, dtype=torch.int32).view(rows, width)
        table[:, : work.context] = table[torch.arange(rows) // 8 * 8, : work.context]
        lengths = (width - torch.arange(rows) * 59 % work.reply).int()
        table, lengths, plan = (x.to(self.runtime.device) for x in (table, lengths, self.backend.plan(table, lengths)))
        return self.random(rows, spec.heads, spec.head_size), self._pool(rows * width), table, lengths, plan

    def _forest(self) -> Forest:
        """Return a forest of long replies, and of two short ones that branch off the first at different depths."""
        work, context = self.work, [0] * self.work.context
        replies = [[number] * work.reply for number in range(work.tokens // work.reply)]
        return pack_forest([context + reply for reply in (*replies, [0] * 9 + [1] * 37, [len(replies)] * 21)])

    def _pool(self, slots: int) -> Pool:
        pool = self.backend.pool(slots)
        for held in pool:
            held.copy_(self.random(*held.shape))
        return pool
