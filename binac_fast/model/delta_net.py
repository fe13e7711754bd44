"""Qwen3.5's recurrent layer in the packed decoder: a short convolution, the gated delta rule and a gated norm."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from binac_fast.model.backends import ModelBackend
from binac_fast.model.backends.base import Angles, Attend, Paths, Selection
from binac_fast.model.decoder import States, Store
from binac_fast.model.layer import Layer, Weights
from binac_kernels import add_norm, split_projection
from binac_kernels.backend import Backend
from binac_kernels.recurrent import convolve, convolve_step, delta_rule, delta_step
from binac_kernels.recurrent.step import delta_gates


class DeltaNetLayer(Layer):
    output = "delta_out"

    def __init__(self, number: int, weights: Weights, backend: ModelBackend) -> None:
        super().__init__(number, weights, backend)
        self.index = backend.spec.recurrent_layers.index(number)
        self.shape = shape = backend.spec.recurrent[self.index]

        def read(name: str, *sizes: int) -> Tensor:
            return weights.read(f"model.layers.{number}.linear_attn.{name}", *sizes)

        self.filters = backend.constant(read("conv1d.weight", shape.channels, 1, shape.width)[:, 0])
        self.norm = backend.constant(read("norm.weight", shape.value_size))
        log_rate, bias = (
            read(name, shape.value_heads).to(backend.runtime.device, torch.float32, copy=True)
            for name in ("A_log", "dt_bias")
        )
        self.gates = -log_rate.exp(), bias

    def mix(
        self, backend: ModelBackend, x: Tensor, angles: Angles, attend: Attend, selection: Selection,
        store: Store | None, paths: Paths | None, only_stores: bool,
    ) -> Tensor | None:  # fmt: skip
        variant, projected = backend.runtime.variant, backend.project(self.linears["delta_in"], x, selection)
        qkv, z, b, a = split_projection(projected, projected.splits, backend=variant("split"))
        if store and store.states:
            out = self._step(store.states, qkv, a, b, variant("recurrent_step"))
        else:
            assert paths is not None
            out = self._along(paths, qkv, a, b, variant)
        return None if only_stores else self.head_norm(backend, out) * F.silu(z)

    def head_norm(self, backend: ModelBackend, heads: Tensor) -> Tensor:
        """Normalise each head of [T, Hv, V], and return [T, Hv·V]. Unlike the model's other norms, it has no offset."""
        rows, variant = heads.flatten(0, 1), backend.runtime.variant("add_norm")
        return add_norm(rows, None, self.norm, eps=backend.spec.norm_eps, backend=variant)[1].view(len(heads), -1)

    def _step(self, rows: States, qkv: Tensor, a: Tensor, b: Tensor, variant: Backend) -> Tensor:
        tails, states = rows.pools[self.index]
        heads = self._heads(convolve_step(qkv, self.filters, None, tails, rows.sources, silu=True, backend=variant))
        return delta_step(*heads, a, b, states, rows.sources, gates=self.gates, backend=variant)

    def _along(self, paths: Paths, qkv: Tensor, a: Tensor, b: Tensor, variant: Callable[[str], Backend]) -> Tensor:
        tails, states = paths.pools[self.index] if paths.pools else (None, None)
        qkv = convolve(qkv, self.filters, None, paths.layout, tails, silu=True, backend=variant("convolution"))
        g, beta = delta_gates(a, b, *self.gates)
        return delta_rule(*self._heads(qkv), g, beta, paths.layout, states, backend=variant("delta_rule"))

    def _heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shape = self.shape
        keys = shape.key_heads, shape.key_size
        q, k, v = qkv.split([keys[0] * keys[1]] * 2 + [shape.value_heads * shape.value_size], 1)
        return q.unflatten(1, keys), k.unflatten(1, keys), v.unflatten(1, (shape.value_heads, shape.value_size))
