"""The sizes of a recurrent layer, and the memory that follows from them."""

from typing import NamedTuple

import torch
from torch import Tensor

from binac_kernels.recurrent.layout import CHUNK


class RecurrentShape(NamedTuple):
    """A causal convolution, and a gated delta rule after it unless there are no heads."""

    channels: int
    width: int  # the convolution reads a token and those before it, this many in all
    key_heads: int = 0
    value_heads: int = 0
    key_size: int = 0
    value_size: int = 0

    def pools(self, slots: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        """Allocate the convolution's `tails`, and then the delta rule's `states` if there is one."""
        tails = torch.zeros(slots, self.width - 1, self.channels, dtype=dtype, device=device)
        state = self.value_heads, self.key_size, self.value_size
        return [tails, torch.zeros(slots, *state, dtype=torch.float32, device=device)] if self.value_heads else [tails]

    def state_bytes(self, dtype: torch.dtype) -> int:
        """Return the bytes of one slot of the pools."""
        return (
            self.width - 1
        ) * self.channels * dtype.itemsize + 4 * self.value_heads * self.key_size * self.value_size

    def saved_bytes(self, dtype: torch.dtype) -> int:
        """Return the bytes that the ops keep of each token for the backward pass."""
        return 2 * self.channels * dtype.itemsize + 8 * self.value_heads

    def working_bytes(self) -> int:
        """Return about the most bytes that a token takes inside the torch variants, in a backward pass."""
        head = 12 * (self.key_size + self.value_size + CHUNK) + self.key_size * self.value_size // CHUNK
        return 4 * max(6 * self.channels, self.value_heads * head)
