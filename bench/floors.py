"""The least work that a pass of a model can take."""

from dataclasses import dataclass

from bench.workloads import Rollouts
from binac_fast.model.architecture import Architecture

WEIGHT_BYTES = 2  # the checkpoints are bf16, and the CPU path keeps them so


@dataclass(frozen=True)
class Work:
    """The base model's GEMMs, with every shared token counted once. Attention and the adapters count as free."""

    spec: Architecture

    @property
    def _layers(self) -> list[int]:
        return [sum(p.inputs * sum(p.outputs.values()) for p in layer.values()) for layer in self.spec.layer_packings]

    @property
    def parameters(self) -> int:
        return sum(self._layers) + self.spec.vocabulary * self.spec.hidden

    @property
    def weight_bytes(self) -> int:
        return WEIGHT_BYTES * self.parameters

    def kv_bytes(self, itemsize: int) -> int:
        """Of one token."""
        return 2 * sum(shape.kv_heads * shape.head_size for shape in self.spec.attentions) * itemsize

    def context_flops(self, tokens: int) -> int:
        """One pass. Of the last layer a context needs only keys and values."""
        return 2 * sum(self._layers[:-1]) * tokens

    def reply_flops(self, tokens: int) -> int:
        """One pass, through the head. With frozen weights the backward pass takes as many."""
        return 2 * self.parameters * tokens

    def decode_bytes(self, sizes: Rollouts, prompt_tokens: int, itemsize: int) -> float:
        """Of all the steps, each reading the weights and the KV once."""
        tokens = prompt_tokens + sizes.rows * sizes.reply / 2
        return sizes.reply * (self.weight_bytes + self.kv_bytes(itemsize) * tokens)
