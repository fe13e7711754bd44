"""The decoder, over a flat list of tokens. What each token attends to is the caller's business."""

from copy import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from binac_fast.model.backends import choose_backend
from binac_fast.model.backends.base import Angles, Attend, Store
from binac_fast.model.families import ModelSpec
from binac_fast.model.layer import Layer, Weights
from binac_fast.model.lora import Adapter
from binac_fast.model.runtime import Runtime
from binac_fast.model.slots import AdapterSlots


class Decoder:
    """The one frozen copy of the base model, which both samples and trains."""

    def __init__(self, spec: ModelSpec, weights: Weights, runtime: Runtime) -> None:
        self.spec, self.runtime, self._weights = spec, runtime, weights
        self.backend = choose_backend(spec, runtime)

        def table(name: str) -> Tensor:
            return weights.read(name, spec.vocabulary, spec.hidden).to(runtime.device, runtime.dtype, copy=True)

        self.embedding = table("model.embed_tokens.weight")
        self.head = self.embedding if spec.tied else table("lm_head.weight")
        self._logits = self.backend.head(self.head)
        self.first_norm = self.backend.constant(weights.read("model.layers.0.input_layernorm.weight", spec.hidden))
        self.layers = [Layer(index, weights, self.backend) for index in range(spec.layers)]
        self.slots = AdapterSlots([layer.linears for layer in self.layers])
        self._ropes = {rope: rope.to(runtime.device) for rope in set(spec.ropes)}
        self._embedding_scale = spec.embedding_scale
        if spec.rounds_embedding_scale:
            self._embedding_scale = torch.tensor(spec.embedding_scale, dtype=runtime.dtype).item()

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        adapter: Adapter | Tensor | None,
        *,
        store: Store | None = None,
        keep: Tensor | None = None,
        recompute: bool = False,
    ) -> Tensor:
        """Final hidden states of the rows in `keep` (all by default). In grad mode they lead back to `adapter.grad`.

        In place of one adapter, a pass that keeps all rows takes each row's from `slots.hold`, as int32 [T].
        `recompute` saves only each layer's input for the backward pass.
        """
        selection = self.slots.hold([adapter])[0] if isinstance(adapter, Adapter) else adapter
        stream, x = self._embed(tokens, isinstance(adapter, Adapter) and torch.is_grad_enabled())
        for layer, angles in zip(self.layers, self._layer_angles(positions), strict=True):
            run = partial(checkpoint, layer, use_reentrant=False, preserve_rng_state=False) if recompute else layer
            rows = keep if layer is self.layers[-1] else None
            stream, x = run(self.backend, stream, x, angles, attend, selection, store, rows)
        return self._for_head(x)

    def decode(
        self,
        tokens: Tensor,
        positions: Tensor,
        adapters: Tensor,
        store: Store,
        table: Tensor,
        lengths: Tensor,
        plan: Tensor,
    ) -> Tensor:
        """The fp32 logits after one more token a row, before the softcap. The last three are `decode_attention`'s."""
        (stream, x), angles = self._embed(tokens, False), self._layer_angles(positions)
        x = self.backend.decode(self.layers, stream, x, angles, adapters, store, table, lengths, plan)
        return self._logits(self._for_head(x))

    def plain(self) -> "Decoder":
        """The same model on torch ops."""
        return self.on(replace(self.runtime, backend="torch", variants={}))

    def on(self, runtime: Runtime) -> "Decoder":
        """The same model on other kernels. The weights are shared where both back ends lay them out alike."""
        backend = choose_backend(self.spec, runtime)
        if type(backend) is not type(self.backend):
            return Decoder(self.spec, self._weights, runtime)
        twin = copy(self)
        twin.runtime, twin.backend = runtime, backend
        return twin

    def _embed(self, tokens: Tensor, requires_grad: bool) -> tuple[Tensor, Tensor]:
        """The residual stream and its norm."""
        stream = self.embedding[tokens]
        if self._embedding_scale != 1:
            stream *= self._embedding_scale
        return self.backend.add_norm(stream.requires_grad_(requires_grad), None, self.first_norm, None)

    def _for_head(self, x: Tensor) -> Tensor:
        """The head has no bias, so dividing its input divides the logits."""
        return x if self.spec.logit_divisor == 1 else x / self.spec.logit_divisor

    def _layer_angles(self, positions: Tensor) -> list[Angles]:
        angles = {rope: on_device.angles(positions) for rope, on_device in self._ropes.items()}
        return [angles[rope] for rope in self.spec.ropes]
