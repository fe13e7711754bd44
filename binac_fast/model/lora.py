"""LoRA adapters on the packed projections. An adapter is passed to the decoder as data, and is never merged."""

from collections.abc import Iterator
from copy import copy
from itertools import accumulate, count, pairwise
from typing import Literal

import torch
from torch import Tensor

from binac_fast.model.families import ModelSpec, Packing
from binac_fast.model.runtime import Runtime

Scope = Literal["reply", "all"]  # an adapter acts from the last assistant header on, or on every token

BASE = 0  # the label of a token that no adapter acts on
_labels = count(BASE + 1)


class Lora:
    """The fp32 factors of P packed projections: a [P·r, K] and b [N, r], as views of their adapter's flat tensors."""

    def __init__(self, packing: Packing, rank: int, scale: float, flat: Tensor, grad: Tensor) -> None:
        self.splits, self.scale = tuple(packing.outputs.values()), scale
        bounds = pairwise(accumulate(self.splits, initial=0))
        self.parts = [(slice(*rows), slice(p * rank, (p + 1) * rank)) for p, rows in enumerate(bounds)]
        cut = len(self.parts) * rank * packing.inputs
        self.a, self.grad_a = (t[:cut].view(-1, packing.inputs) for t in (flat, grad))
        self.b, self.grad_b = (t[cut:].view(-1, rank) for t in (flat, grad))

    @staticmethod
    def size(packing: Packing, rank: int) -> int:
        return rank * sum(packing.inputs + outputs for outputs in packing.outputs.values())


class Adapter:
    """LoRA on every linear layer. `weights` is one fp32 tensor; the backward pass adds to `grad`."""

    def __init__(self, spec: ModelSpec, runtime: Runtime, rank: int, alpha: float, seed: int = 0) -> None:
        self.spec, self.rank, self.alpha = spec, rank, alpha
        size = spec.layers * sum(Lora.size(packing, rank) for packing in spec.packings.values())
        self.weights = torch.zeros(size, device=runtime.device)
        self.grad = self.weights.grad = torch.zeros_like(self.weights)
        self.layers = self._views()
        generator = torch.Generator().manual_seed(seed)
        for lora in self._loras():
            bound = lora.a.shape[1] ** -0.5  # as PEFT starts: A uniform, B zero
            lora.a.copy_(torch.empty(lora.a.shape).uniform_(-bound, bound, generator=generator))
        self.refresh()

    def refresh(self) -> None:
        """Call after changing `weights`. Under the new label, no KV or working copy of the old weights matches."""
        self.label = next(_labels)

    def snapshot(self, weights: Tensor | None = None) -> "Adapter":
        """A copy, or one with these weights, to sample and score with while the adapter trains on."""
        frozen = copy(self)
        frozen.weights = (self.weights if weights is None else weights).clone()
        frozen.refresh()
        frozen.layers = frozen._views()
        return frozen

    def move_towards(self, other: "Adapter", share: float) -> None:
        self.weights.lerp_(other.weights, share)
        self.refresh()

    def randomise(self, std: float) -> None:
        """Give B, which starts at zero, the same noise each time: for checks that an adapter is really applied."""
        generator = torch.Generator(self.weights.device).manual_seed(0)
        for name, tensor in self.tensors().items():
            if "lora_B" in name:
                tensor.normal_(std=std, generator=generator)
        self.refresh()

    def tensors(self, *, grad: bool = False) -> dict[str, Tensor]:
        """Views of each projection's factors, or of their gradients, under PEFT's names."""
        views = {}
        for index, layer in enumerate(self.layers):
            for name, packing in self.spec.packings.items():
                lora = layer[name]
                a, b = (lora.grad_a, lora.grad_b) if grad else (lora.a, lora.b)
                for module, (rows, ranks) in zip(packing.outputs, lora.parts, strict=True):
                    prefix = f"base_model.model.model.layers.{index}.{module}"
                    views[f"{prefix}.lora_A.weight"], views[f"{prefix}.lora_B.weight"] = a[ranks], b[rows]
        return views

    def _views(self) -> list[dict[str, Lora]]:
        packings, rank = self.spec.packings, self.rank
        sizes = [Lora.size(packing, rank) for packing in packings.values()] * self.spec.layers
        pieces = zip(self.weights.split(sizes), self.grad.split(sizes), strict=True)
        return [
            {name: Lora(packing, rank, self.alpha / rank, *next(pieces)) for name, packing in packings.items()}
            for _ in range(self.spec.layers)
        ]

    def _loras(self) -> Iterator[Lora]:
        return (lora for layer in self.layers for lora in layer.values())
