"""One layer of the packed decoder: four projections, and what its back end does between them."""

from typing import Protocol

import torch
from torch import Tensor

from binac_fast.model.backends import ModelBackend
from binac_fast.model.backends.base import Angles, Attend, Selection
from binac_fast.model.bank import Linear
from binac_fast.model.decoder import Store
from binac_fast.model.rows import select_rows


class Weights(Protocol):
    """A checkpoint's tensors, under the names that they have in a text-only transformers model."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor: ...


class Layer:
    """A layer also applies the next layer's first norm, or the final norm, since that is fused with its last sum."""

    def __init__(self, index: int, weights: Weights, backend: ModelBackend) -> None:
        self.index, spec = index, backend.spec
        prefix = f"model.layers.{index}"

        def norm(name: str, size: int = spec.hidden) -> Tensor:
            return backend.constant(weights.read(f"{name}.weight", size))

        def linear(name: str) -> Linear:
            packing = spec.packings[name]
            parts = {f"{prefix}.{module}": size for module, size in packing.outputs.items()}
            pieces = [weights.read(f"{part}.weight", size, packing.inputs) for part, size in parts.items()]
            weight = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            biased = any(f"{part}.bias" in weights for part in parts)
            bias = torch.cat([weights.read(f"{part}.bias", size) for part, size in parts.items()]) if biased else None
            if packing.order is not None:
                weight, bias = weight[packing.order], None if bias is None else bias[packing.order]
            return backend.linear(weight, bias, tuple(parts.values()))

        self.linears = {name: linear(name) for name in spec.packings}
        self.qk_norms: tuple[Tensor, Tensor] | None = None
        if spec.qk_norm:
            self.qk_norms = tuple(norm(f"{prefix}.self_attn.{x}_norm", spec.head_size) for x in "qk")  # type: ignore[assignment]
        following = norm(f"model.layers.{index + 1}.input_layernorm" if index + 1 < spec.layers else "model.norm")
        # After attention and after the MLP: the norm of the residual sum, and that of the update before it is added.
        self.attention_norms: tuple[Tensor, Tensor | None] = norm(f"{prefix}.post_attention_layernorm"), None
        self.mlp_norms: tuple[Tensor, Tensor | None] = following, None
        if spec.output_norms:
            self.attention_norms = norm(f"{prefix}.pre_feedforward_layernorm"), self.attention_norms[0]
            self.mlp_norms = following, norm(f"{prefix}.post_feedforward_layernorm")

    def __call__(
        self,
        backend: ModelBackend,
        stream: Tensor,
        x: Tensor,
        angles: Angles,
        attend: Attend,
        selection: Selection,
        store: Store | None,
        keep: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Take the residual stream and its norm `x`, each [T, H], and return the next two for the rows in `keep`."""
        linears, project = self.linears, backend.project
        target = store and (*store.pools[self.index], store.slots)
        q, k, v = backend.qkv(project(linears["qkv"], x, selection), angles, self.qk_norms, target)
        if keep is not None and not len(keep):
            return stream[:0], x[:0]
        x = attend(self.index, q, k, v).flatten(1)
        if keep is not None:
            stream, x = (select_rows(whole, keep, repeats=False) for whole in (stream, x))
        stream, x = backend.add_norm(stream, project(linears["out"], x, selection), *self.attention_norms)
        x = backend.gate(project(linears["gate_up"], x, selection))
        return backend.add_norm(stream, project(linears["down"], x, selection), *self.mlp_norms)
