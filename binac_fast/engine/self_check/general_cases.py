"""The calls by which the start-up check tries the kernels that run inside a transformers model's layers."""

from collections.abc import Iterator

import torch
from torch import Tensor

from binac_fast.engine.self_check.cases import Cases, Results, named
from binac_kernels import LoraLinear, split_projection
from binac_kernels.layer.reference import rms_norm

EPSILON = 1e-6


class GeneralCases(Cases):
    def linear(self) -> Iterator[Results]:
        """Check the projections in training only, since their own kernels are all in the backward pass."""
        for inputs, outputs in self._sizes() if self.runtime.trains else ():
            linear, grads = self._linear(inputs, outputs)
            for index in self._indices():
                rows = self.work.tokens if index == self._indices()[0] else self.work.rows
                x = self.random(rows, inputs).requires_grad_()
                results = {"output": self._project(linear, x, index)}
                results |= self._gradients(results, input=x) | dict(zip(("dA", "dB"), grads[index], strict=True))
                yield named(f"projection to {outputs}", results)

    def split(self) -> Iterator[Results]:
        rows = self.work.rows
        mixed = torch.arange(rows, dtype=torch.int32, device=self.runtime.device) % (self.work.adapters + 1) - 1
        for inputs, outputs in self._sizes():
            linear, _ = self._linear(inputs, outputs)
            for adapter in (*self._indices(), mixed):
                yield {f"projection to {outputs}": self._project(linear, self.random(rows, inputs), adapter)}

    def liger(self) -> Iterator[Results]:
        """Check norms as wide as the model and as its heads, and gates as wide as its widest projection."""
        from binac_fast.model.general import fusions

        fused, rows, trains = self.runtime.variant("liger") != "torch", self.work.rows, self.runtime.trains
        for size in (self.spec.hidden, *self.work.head_sizes):
            x, weight = self.random(rows, size).requires_grad_(trains), self.random(size)
            results = {"output": (fusions.liger_norm if fused else rms_norm)(x, weight, EPSILON, 1.0)}
            yield named(f"norm of {size}", results | self._gradients(results, input=x))
        size = min(max(outputs for _, outputs in self._sizes()), fusions.LARGEST_LIGER_ROW)
        for name, activation in fusions.LIGER_GATES.items():
            gate, up = (self.random(rows, size).requires_grad_(trains) for _ in range(2))
            product = fusions.liger_gate(name, gate.clone(), up.clone()) if fused else activation(gate) * up
            yield named(name, {"output": product} | self._gradients({"output": product}, gate=gate, up=up))

    def _sizes(self) -> list[tuple[int, int]]:
        """Return the inputs and outputs of one projection of each width. The kernels depend on nothing else."""
        packings = (packing for layer in self.spec.layer_packings for packing in layer.values())
        return [(inputs, outputs) for outputs, inputs in {sum(p.outputs.values()): p.inputs for p in packings}.items()]

    def _linear(self, inputs: int, outputs: int) -> tuple[LoraLinear, list[tuple[Tensor, Tensor]]]:
        """Return a projection whose adapters' terms are about as large as the frozen one, and their gradients."""
        rank, grads = self.work.rank, []
        linear = LoraLinear(self._weight(outputs, inputs), rank=rank, slots=self.work.adapters)
        for index in range(self.work.adapters):
            a, b = self._weight(rank, inputs).float(), self._weight(outputs, rank).float()
            grads.append((torch.zeros_like(a), torch.zeros_like(b)))
            linear.load(index, a, b, grads=grads[-1])
        return linear, grads

    def _project(self, linear: LoraLinear, x: Tensor, adapter: int | Tensor) -> Tensor:
        projected = linear(x, adapter, backend=self.runtime.variant("linear"))
        return split_projection(projected, linear.splits, backend=self.runtime.variant("split"))[0]
