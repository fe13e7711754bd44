"""A token sequence together with the adapter that acts on each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from binac_fast.model.lora import BASE
from binac_kernels.forest import Forest, pack_forest


@dataclass(frozen=True, eq=False)
class Path:
    tokens: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, tokens: Sequence[int], start: int, label: int) -> "Path":
        """The base model acts before `start`, and the adapter with this label from there on."""
        return cls(np.array(tokens, dtype=np.int64), np.where(np.arange(len(tokens)) < start, BASE, label))

    def __len__(self) -> int:
        return len(self.tokens)

    def head(self, length: int) -> "Path":
        return Path(self.tokens[:length], self.labels[:length])

    @cached_property
    def key(self) -> bytes:
        """Sorting by this puts paths with a common prefix next to each other."""
        return np.stack([self.labels, self.tokens], axis=1).astype(">i4").tobytes()

    def shared(self, other: "Path | None") -> int:
        """The length of the common prefix."""
        if other is None:
            return 0
        n = min(len(self), len(other))
        differs = (self.tokens[:n] != other.tokens[:n]) | (self.labels[:n] != other.labels[:n])
        return int(differs.argmax()) if differs.any() else n


def pack_paths(paths: Sequence[Path]) -> Forest:
    return pack_forest([path.tokens for path in paths], [path.labels for path in paths])
