"""A token sequence together with the adapter that acts on each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from binac_kernels.forest import Forest, pack_forest

TOKEN_BITS = 32
LOW_BITS = (1 << TOKEN_BITS) - 1


@dataclass(frozen=True, eq=False)
class TokenPath:
    keys: np.ndarray  # int64 [length]: a token's id in the low 32 bits, and its adapter's label above them

    @classmethod
    def of(cls, tokens: Sequence[int] | np.ndarray, start: int, label: int) -> "TokenPath":
        """Make a path on which the base model acts before `start`, and the adapter with this label from there on."""
        keys = np.array(tokens, np.int64)
        keys[start:] += label << TOKEN_BITS
        return cls(keys)

    def __len__(self) -> int:
        return len(self.keys)

    def head(self, length: int) -> "TokenPath":
        return TokenPath(self.keys[:length])

    @cached_property
    def key(self) -> bytes:
        """Sorting by this puts paths with a common prefix next to each other."""
        return self.keys.astype(">i8").tobytes()

    def shared(self, other: "TokenPath | None") -> int:
        """Return the length of the prefix that both paths have in common."""
        return 0 if other is None else common_prefix(self.keys, other.keys)


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    n = min(len(first), len(second))
    differs = first[:n] != second[:n]
    return at if n and differs[at := int(differs.argmax())] else n


def pack_paths(paths: Sequence[TokenPath], marks: Sequence[np.ndarray] | None = None) -> Forest:
    """Tokens with different `marks` are kept apart. A mark goes in the bits of the forest's label above `LOW_BITS`."""
    labels = [p.keys >> TOKEN_BITS for p in paths]
    if marks is not None:
        labels = [label | mark << TOKEN_BITS for label, mark in zip(labels, marks, strict=True)]
    return pack_forest([p.keys & LOW_BITS for p in paths], labels)
