"""Tile shapes of the Triton kernels that loop over matrix products.

The tables come from the compiler's report of registers and shared memory. A card may time a table's tile against its
neighbours, the `candidates`, and name the fastest in an op's `backend`.
"""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Tile(NamedTuple):
    """A program holds some rows of one operand, and loops over the other `step` rows at a time."""

    held: int
    step: int
    warps: int
    stages: int
    apart: bool = False  # dK and dV take a launch each, since both sums do not fit in registers

    def __str__(self) -> str:
        return f"{self.held} × {self.step}, {self.warps} warps, {self.stages} stages"

    def arguments(self, held: str, step: str) -> dict[str, int]:
        """Under the kernel's own names for the two sizes."""
        return {held: self.held, step: self.step, "num_warps": self.warps, "num_stages": self.stages}


class Tiles(NamedTuple):
    forward: Tile  # holds queries, as `dq` does
    dq: Tile
    dkv: Tile  # holds keys
    decode: Tile  # holds at most this many queries; the plan's blocks may need fewer
    products: Tile = Tile(256, 64, 4, 2)  # of LoRA's backward pass: it holds columns, and steps over tokens


# By the largest head size served. PORTABLE and FP32 fit in 99 KiB of shared memory. Keys are found through an index,
# whose load takes stages too: 5 stages prefetch as far as 3 do for queries.
HOPPER = {
    64: Tiles(Tile(128, 64, 8, 5), Tile(128, 64, 8, 5), Tile(128, 64, 8, 3), Tile(64, 64, 4, 3)),
    128: Tiles(Tile(128, 64, 8, 5), Tile(128, 64, 8, 5), Tile(128, 32, 8, 3), Tile(64, 64, 4, 3)),
    256: Tiles(Tile(128, 32, 8, 5), Tile(128, 32, 8, 5), Tile(128, 32, 8, 3, apart=True), Tile(64, 32, 4, 3)),
}
PORTABLE = {
    64: Tiles(Tile(128, 64, 8, 5), Tile(128, 64, 8, 5), Tile(128, 32, 8, 3), Tile(64, 64, 4, 3)),
    128: Tiles(Tile(128, 32, 8, 5), Tile(128, 32, 8, 3), Tile(128, 16, 8, 3), Tile(64, 64, 4, 3)),
    256: Tiles(Tile(32, 32, 4, 5), Tile(32, 32, 4, 3), Tile(32, 32, 4, 2), Tile(64, 32, 8, 3)),
}
FP32 = {
    64: Tiles(Tile(32, 32, 4, 1), Tile(32, 32, 4, 1), Tile(32, 32, 4, 1), Tile(16, 32, 4, 1), Tile(64, 16, 4, 2)),
    256: Tiles(Tile(16, 16, 8, 1), Tile(16, 16, 8, 1), Tile(16, 16, 8, 1), Tile(16, 16, 8, 1), Tile(64, 16, 4, 2)),
}


class Chip(NamedTuple):
    is_hopper: bool
    multiprocessors: int


@cache
def chip(device: torch.device) -> Chip:
    if device.type != "cuda":
        return Chip(is_hopper=True, multiprocessors=4)  # the interpreter
    properties = torch.cuda.get_device_properties(device)
    return Chip(properties.major == 9, properties.multi_processor_count)


def candidates(kernel: str, dtype: torch.dtype, device: torch.device, head_size: int = 0) -> list[Tile]:
    """The table's tile for one of the fields of `Tiles`, and then its neighbours. Some may not fit the card."""
    table = FP32 if dtype == torch.float32 else HOPPER if chip(device).is_hopper else PORTABLE
    tile = _listed(table, kernel, head_size)
    if table is FP32:  # it is for checking, and need not be fast
        return [tile]
    return [
        tile,
        tile._replace(held=tile.held // 2, warps=4, stages=min(tile.stages, 3)),  # two programs a multiprocessor
        tile._replace(step=2 * tile.step, stages=max(tile.stages - 2, 2)),
        tile._replace(stages=3 if tile.stages != 3 else 4),
    ]


def backend_with(chosen: Mapping[str, int]) -> str:
    """The `backend` that runs these kernels on their candidates of these numbers."""
    named = ",".join(f"{kernel}={number}" for kernel, number in chosen.items() if number)
    return f"triton:{named}" if named else "triton"


def tile_for(kernel: str, backend: str, x: Tensor, head_size: int = 0) -> Tile:
    """For a launch on the dtype and device of `x`."""
    if backend == "cautious":
        return _listed(FP32 if x.dtype == torch.float32 else PORTABLE, kernel, head_size)._replace(stages=1)
    chosen = dict(pair.split("=") for pair in backend.partition(":")[2].split(",") if pair)
    return candidates(kernel, x.dtype, x.device, head_size)[int(chosen.get(kernel, 0))]


def _listed(table: Mapping[int, Tiles], kernel: str, head_size: int) -> Tile:
    return getattr(table[min(size for size in table if size >= head_size)], kernel)
