"""Score tokens against the whole vocabulary, a tile of logits at a time.

With z the logits and s the softcap's derivative, d logp / d hidden is
(1 − p) · (s[y] · W[y] − Σ softmax(z)[v] · s[v] · W[v]) / temperature, the softmax and the sum being over v ≠ y.
That is one vector a token, so the forward pass builds it while it has the tile, and the logits are never needed again.
"""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from binac_kernels.backend import uses_triton
from binac_kernels.head import steps_native, steps_torch
from binac_kernels.head.gemm import gemm, operand_dtype
from binac_kernels.head.layout import ABSENT, IGNORE, MAX_TILE_WIDTH, Scores, Softmax
from binac_kernels.head.objective import Policy

CPU_TILE = (1024, 2048)  # rows and columns: with its exponentials, it stays in the last-level cache


@dataclass(frozen=True)
class Sweep:
    temperature: float
    softcap: float | None
    workspace_bytes: int
    backend: str

    def score(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, signals: Tensor | None, policy: Policy | None, grad: bool
    ) -> tuple[Tensor, Tensor]:
        """The table of Scores, and d value / d hidden in fp32, which has no rows unless `grad`."""
        tokens, size = hidden.shape
        scores = hidden.new_empty(len(Scores._fields), tokens, dtype=torch.float32)
        direction = hidden.new_zeros(tokens if grad else 0, size, dtype=torch.float32)
        height, width = self._tile_shape(hidden, weight)
        tile = _Tile(self, hidden, weight, height * width, with_mix=grad)
        for first in range(0, tokens, height):
            rows = slice(first, first + height)
            block, wanted = hidden[rows].to(tile.dtype).contiguous(), targets[rows]
            total = direction[rows] if grad else None
            softmax = _start_softmax(scores.new_full((len(block),), ABSENT))
            for start in range(0, len(weight), width):
                words = weight[start : start + width].to(tile.dtype)
                mix = tile.absorb(block, words, wanted - start, softmax, total)
                if mix is not None and total is not None:
                    gemm(mix, words, total, self.backend, accumulate=True)
            given = None if signals is None else signals[:, rows]
            tile.steps.finish(softmax, wanted, weight, given, policy, scores[:, rows], total, self.temperature)
        return scores, direction

    def score_live(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, signals: Tensor | None, policy: Policy | None, grad: bool
    ) -> tuple[Tensor, Tensor]:
        """`score`, skipping ignored rows where counting them costs no host sync."""
        if not hidden.is_cpu or uses_triton(self.backend, hidden) or not (targets == IGNORE).any():
            return self.score(hidden, weight, targets, signals, policy, grad)
        live = (targets != IGNORE).nonzero()[:, 0]
        given = None if signals is None else signals[:, live]
        scores, direction = self.score(hidden[live], weight, targets[live], given, policy, grad)
        if grad:
            direction = direction.new_zeros(hidden.shape).index_copy_(0, live, direction)
        return scores.new_zeros(len(scores), len(targets)).index_copy_(1, live, scores), direction

    def weight_gradient(self, hidden: Tensor, weight: Tensor, targets: Tensor, scores: Tensor, grad: Tensor) -> Tensor:
        """The gradient of Σ grad · value. It depends on `grad` row by row, so the logits are computed again."""
        saved = Scores(*scores)
        pull = saved.pull * grad
        idle = pull == 0  # such a row may hold anything, NaN included
        log_rest, target_slope = saved.log_rest.masked_fill(idle, 0), saved.target_slope.masked_fill(idle, 0)
        result = weight.new_empty(weight.shape)
        height, width = self._tile_shape(hidden, weight)
        tile = _Tile(self, hidden, weight, height * width, with_mix=True)
        for start in range(0, len(weight), width):
            words = weight[start : start + width].to(tile.dtype)
            total = words.new_zeros(words.shape, dtype=torch.float32)
            for first in range(0, len(hidden), height):
                rows = slice(first, first + height)
                block, columns = hidden[rows].to(tile.dtype).masked_fill(idle[rows, None], 0), targets[rows] - start
                # No logit of the rest exceeds this peak, so `mix` comes back normalised.
                mix = tile.absorb(block, words, columns, _start_softmax(log_rest[rows]), None)
                assert mix is not None
                own = -target_slope[rows] * ((columns >= 0) & (columns < len(words)))
                mix.scatter_add_(1, columns.clamp(0, len(words) - 1)[:, None], own[:, None].to(mix.dtype))
                gemm(mix.T, block.mul_(-pull[rows, None]), total, self.backend, accumulate=True)
            result[start : start + width] = total
        return result

    def _tile_shape(self, hidden: Tensor, weight: Tensor) -> tuple[int, int]:
        (tokens, size), vocab = hidden.shape, len(weight)
        height, width = CPU_TILE if hidden.is_cpu else (tokens, MAX_TILE_WIDTH)
        height, width = max(1, min(height, tokens)), min(width, vocab)
        # At most four fp32 copies of the tile, three of each operand, and some numbers a row.
        while (needed := 16 * height * width + 12 * (height + width) * size + 256 * height) > self.workspace_bytes:
            if height == width == 1:
                raise ValueError(f"workspace_bytes must be at least {needed}, not {self.workspace_bytes}")
            height, width = (-(-height // 2), width) if 2 * height > width else (height, -(-width // 2))
        chunks = -(-tokens // height)
        return (-(-tokens // chunks) if chunks else 1), width


class _Tile:
    """The buffers of one tile, reused for all of them."""

    def __init__(self, sweep: Sweep, hidden: Tensor, weight: Tensor, size: int, with_mix: bool) -> None:
        self.sweep = sweep
        self.steps: ModuleType = steps_native if hidden.is_cpu and sweep.backend == "auto" else steps_torch
        self.dtype = mix_dtype = operand_dtype(hidden, weight, sweep.backend)
        if uses_triton(sweep.backend, hidden):
            from binac_kernels.head import steps_triton

            self.steps, mix_dtype = steps_triton, hidden.dtype
        self.logits = hidden.new_empty(size, dtype=torch.float32)
        self.mix = hidden.new_empty(size, dtype=mix_dtype) if with_mix else None

    def absorb(
        self, block: Tensor, words: Tensor, columns: Tensor, softmax: Tensor, total: Tensor | None
    ) -> Tensor | None:
        """Add the logits of `block` and `words` to `softmax`, and return their `mix`."""
        shape, size = (len(block), len(words)), len(block) * len(words)
        logits = gemm(block, words.T, self.logits[:size].view(shape), self.sweep.backend)
        mix = None if self.mix is None else self.mix[:size].view(shape)
        self.steps.absorb(logits, columns, softmax, mix, total, self.sweep.temperature, self.sweep.softcap)
        return mix


def _start_softmax(peak: Tensor) -> Tensor:
    zero = torch.zeros_like(peak)
    return torch.stack(Softmax(peak=peak, mass=zero, moment=zero, target=zero, target_slope=zero + 1))
