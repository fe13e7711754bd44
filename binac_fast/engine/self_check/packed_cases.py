"""The calls by which the start-up check tries the ops between the packed decoder's GEMMs."""

from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from binac_fast.engine.self_check.cases import Cases, Results, named
from binac_fast.model.backends import ModelBackend, choose_backend
from binac_fast.model.backends.base import Projected
from binac_fast.model.bank import AdapterBank
from binac_fast.model.delta_net import DeltaNetLayer
from binac_fast.model.families import ModelSpec
from binac_fast.model.layer import AttentionLayer, Layer
from binac_fast.model.loading import RandomWeights
from binac_fast.model.lora import Adapter
from binac_kernels import split_projection

# The passes without gradients: whose adapter the rows take, and the dtype of the slots that their KV is stored in.
PASSES = {
    "scoring": ("one", None),
    "scoring by the base model": ("none", None),
    "prefill": ("one", torch.int64),
    "prefill by the base model": ("none", torch.int64),
    "mixed prefill": ("mixed", torch.int64),
    "decode": ("mixed", torch.int32),
}

Reader = Callable[[Projected, int, torch.dtype | None], Results]  # of a projection, its rows and the slots' dtype


class PackedCases(Cases):
    spec: ModelSpec

    def linear(self) -> Iterator[Results]:
        """Check the projections in training only, since their own kernels are all in the backward pass."""
        for name, reader in self._readers().items():
            yield from self._trained(name, reader)

    def add_norm(self) -> Iterator[Results]:
        stream = self.random(self.work.rows, self.spec.hidden).requires_grad_(self.runtime.trains)
        first = {"norm": self.backend.add_norm(stream, None, self._layers[0].mlp_norms[0], None)[1]}
        yield named("first layer", first | self._gradients(first, residual=stream))
        yield from self._every_pass("out")
        yield from self._trained("down", self._readers()["down"])
        for layer in self._layers:
            if isinstance(layer, DeltaNetLayer):
                yield from self._every_pass("delta_out")
                heads = self.random(self.work.rows, layer.shape.value_heads, layer.shape.value_size)
                normed = {"norm": layer.head_norm(self.backend, heads.requires_grad_(self.runtime.trains))}
                yield named("recurrent heads", normed | self._gradients(normed, input=heads))

    def qkv(self) -> Iterator[Results]:
        return self._every_pass("qkv")

    def gate(self) -> Iterator[Results]:
        return self._every_pass("gate_up")

    def split(self) -> Iterator[Results]:
        for name in ["qkv"] * self.spec.output_gate + ["delta_in"] * bool(self.spec.recurrent):
            yield from self._every_pass(name)

    def _logits(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        return self.backend.head(weight)

    @cached_property
    def backend(self) -> ModelBackend:
        return choose_backend(self.spec, self.runtime)

    @cached_property
    def _layers(self) -> list[Layer]:
        """An attention layer, and after it a recurrent one if the model has those."""
        spec, rank = (
            self.spec.with_layers(self.spec.attention_layers[0], *self.spec.recurrent_layers[:1]),
            self.work.rank,
        )
        weights, backend = RandomWeights(spec, self.runtime.device), choose_backend(spec, self.runtime)
        layers = [
            AttentionLayer(0, weights, backend),
            *(DeltaNetLayer(n, weights, backend) for n in spec.recurrent_layers),
        ]
        self._adapters = [Adapter(spec, self.runtime, rank, rank, seed) for seed in range(self.work.adapters)]
        for adapter in self._adapters:
            adapter.randomise(rank**-0.5)  # its term is about as large as the frozen one
        AdapterBank([layer.linears for layer in layers]).hold(self._adapters)  # adapter n gets index n
        return layers

    def _home(self, name: str) -> int:
        """Return the first of `_layers` that has this projection."""
        return next(number for number, layer in enumerate(self._layers) if name in layer.linears)

    def _readers(self) -> dict[str, Reader]:
        """Return, by each projection's name, a function that runs the op that follows it."""
        spec, backend, layer = self.spec, self.backend, self._layers[0]

        def qkv(projected: Projected, rows: int, dtype: torch.dtype | None) -> Results:
            turns, pool = 10 * self.random(rows, spec.head_size // 2).float(), backend.pool(rows)
            store = None if dtype is None else (*pool, torch.arange(rows, dtype=dtype, device=turns.device).flip(0))
            gate, projected = backend.take_gate(projected)
            q, k, v = backend.qkv(projected, (turns.cos(), turns.sin()), layer.qk_norms, store)
            results = {"q": q, "k": k, "v": v} | ({} if gate is None else {"gate": gate})
            return results | ({"stored k": pool[0], "stored v": pool[1]} if store else {})

        def delta_in(projected: Projected, *_: object) -> Results:
            parts = split_projection(projected, projected.splits, backend=self.runtime.variant("split"))
            return dict(zip(("qkv", "z", "b", "a"), parts, strict=True))

        def out(projected: Projected, rows: int, _: object) -> Results:
            self._stream = self.random(rows, spec.hidden).requires_grad_(torch.is_grad_enabled())
            total, norm = backend.add_norm(self._stream, projected, *layer.attention_norms)
            return {"sum": total, "norm": norm}

        def down(projected: Projected, rows: int, _: object) -> Results:
            """Return the norm but not the residual sum, which nothing reads in the last layer either."""
            return {"norm": backend.add_norm(self.random(rows, spec.hidden), projected, *layer.mlp_norms)[1]}

        readers: dict[str, Reader] = {"qkv": qkv, "out": out, "gate_up": lambda y, *_: {"product": backend.gate(y)}}
        return readers | {"down": down} | ({"delta_in": delta_in, "delta_out": out} if spec.recurrent else {})

    def _trained(self, name: str, reader: Reader) -> Iterator[Results]:
        home = self._home(name)
        packing, linear = self.spec.packings[name], self._layers[home].linears[name]
        for index in self._indices() if self.runtime.trains else ():
            rows = self.work.tokens if index == self._indices()[0] else self.work.rows
            x, lora = self.random(rows, packing.inputs).requires_grad_(), self._adapters[index].layers[home][name]
            results = reader(self.backend.project(linear, x, index), rows, None)
            results |= self._gradients(results, input=x, **({"residual": self._stream} if "sum" in results else {}))
            for module, (outputs, ranks) in zip(packing.outputs, lora.parts, strict=True):
                results |= {f"dA of {module}": lora.grad_a[ranks], f"dB of {module}": lora.grad_b[outputs]}
            yield named(name, results)

    def _every_pass(self, name: str) -> Iterator[Results]:
        reader, rows, linear = self._readers()[name], self.work.rows, self._layers[self._home(name)].linears[name]
        yield from self._trained(name, reader)
        mixed = torch.arange(rows, dtype=torch.int32, device=self.runtime.device) % (self.work.adapters + 1) - 1
        selections = {"one": self._indices(), "none": [None], "mixed": [mixed]}
        for label, (whose, dtype) in PASSES.items():
            for selection in selections[whose]:
                with torch.no_grad():
                    x = self.random(rows, self.spec.packings[name].inputs)
                    results = reader(self.backend.project(linear, x, selection), rows, dtype)
                yield named(f"{name} in {label}", results)
