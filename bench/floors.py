"""The least work that a pass of a model can take."""

from dataclasses import dataclass

from bench.workloads import Rollouts
from binac_fast.model.families import ModelSpec

WEIGHT_BYTES = 2  # the checkpoints are bf16, and the CPU path keeps them so


@dataclass(frozen=True)
class Work:
    """The base model's GEMMs, with every shared token counted once. Attention and the adapters count as free."""

    spec: ModelSpec

    @property
    def _layer(self) -> int:
        return sum(packing.inputs * sum(packing.outputs.values()) for packing in self.spec.packings.values())

    @property
    def parameters(self) -> int:
        return self._layer * self.spec.layers + self.spec.vocabulary * self.spec.hidden

    @property
    def weight_bytes(self) -> int:
        return WEIGHT_BYTES * self.parameters

    def kv_bytes(self, itemsize: int) -> int:
        """Of one token."""
        return 2 * self.spec.layers * self.spec.kv_heads * self.spec.head_size * itemsize

    def context_flops(self, tokens: int) -> int:
        """One pass. Of the last layer a context needs only keys and values."""
        return 2 * self._layer * (self.spec.layers - 1) * tokens

    def reply_flops(self, tokens: int) -> int:
        """One pass, through the head. With frozen weights the backward pass takes as many."""
        return 2 * self.parameters * tokens

    def decode_bytes(self, sizes: Rollouts, prompt_tokens: int, itemsize: int) -> float:
        """Of all the steps, each reading the weights and the KV once."""
        tokens = prompt_tokens + sizes.rows * sizes.reply / 2
        return sizes.reply * (self.weight_bytes + self.kv_bytes(itemsize) * tokens)
