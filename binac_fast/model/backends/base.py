"""What a decoder needs of its kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from binac_fast.model.families import ModelSpec
from binac_fast.model.lora import Lora
from binac_fast.model.runtime import Runtime
from binac_kernels import Forest, tree_attention, tree_layout

Projected = Any  # what a back end's `project` returns, which only the same back end reads
Pool = tuple[Tensor, Tensor]  # a layer's keys and values, each [slots, Hkv, D]
Angles = tuple[Tensor, Tensor]  # RoPE's cosines and sines, each fp32 [T, D/2]
Selection = int | Tensor | None  # the adapter slot of all rows, int32 [T] with each row's slot or -1, or no adapter
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""(layer, q [T, Hq, D], k [T, Hkv, D], v [T, Hkv, D]) -> [T, Hq, D]"""


class Store(NamedTuple):
    """Where a pass writes its keys and values."""

    pools: list[Pool]  # a layer each
    slots: Tensor  # a token each


class Linear(Protocol):
    """A frozen packed projection, with slots for adapters' working copies."""

    def reserve(self, rank: int, slots: int) -> None:
        """Replace the slots by empty ones."""

    def load(self, slot: int, lora: Lora) -> None:
        """A backward pass through this slot then adds to the gradients of `lora`."""


class DecoderLayer(Protocol):
    """What a back end sees of a `Layer`, if it runs whole layers."""

    index: int
    linears: dict[str, Any]
    qk_norms: tuple[Tensor, Tensor] | None
    attention_norms: tuple[Tensor, Tensor | None]
    mlp_norms: tuple[Tensor, Tensor | None]

    @property
    def __call__(self) -> Callable[..., tuple[Tensor, Tensor]]: ...


class ModelBackend(ABC):
    """The ops that take a `Projected` are differentiable, unless they write to a pool."""

    def __init__(self, spec: ModelSpec, runtime: Runtime) -> None:
        self.spec, self.runtime = spec, runtime
        self.norm_offset = spec.norm_offset

    def constant(self, tensor: Tensor) -> Tensor:
        """A norm's weight, as the ops take it."""
        return tensor.to(self.runtime.device, self.runtime.dtype, copy=True)

    @property
    @abstractmethod
    def saved_width(self) -> int:
        """How many activations of the runtime's dtype one layer keeps of a token, for the backward pass."""

    @abstractmethod
    def linear(self, weight: Tensor, bias: Tensor | None, splits: tuple[int, ...]) -> Linear: ...

    @abstractmethod
    def project(self, linear: Any, x: Tensor, selection: Selection) -> Projected: ...

    @abstractmethod
    def add_norm(
        self, stream: Tensor, update: Projected | None, weight: Tensor, update_weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The residual stream with the update added, and its norm."""

    @abstractmethod
    def qkv(
        self,
        projected: Projected,
        angles: Angles,
        weights: tuple[Tensor, Tensor] | None,
        store: tuple[Tensor, Tensor, Tensor] | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v after the QK norm and RoPE. `store` is a pool and each row's slot in it, int32 or int64."""

    @abstractmethod
    def gate(self, projected: Projected) -> Tensor: ...

    @abstractmethod
    def pool(self, slots: int) -> Pool: ...

    @abstractmethod
    def plan(self, table: Tensor, lengths: Tensor) -> Tensor:
        """What `decode_attention` needs besides these host tensors. Its shape depends only on theirs."""

    @abstractmethod
    def decode_attention(
        self, q: Tensor, pool: Pool, table: Tensor, lengths: Tensor, plan: Tensor, window: int | None
    ) -> Tensor: ...

    def tree_attention(self, forest: Forest, live: Tensor, homes: Tensor, pools: Sequence[Pool]) -> Attend:
        """For the `live` nodes of a forest, with gradients. The other nodes' KV lies in the pools' slots `homes`."""
        spec, layout = self.spec, tree_layout(forest, live, homes, device=self.runtime.device)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return tree_attention(
                q, k, v, layout, context=pools[layer], scale=spec.attention_scale, softcap=spec.attention_softcap,
                window=spec.windows[layer], backend=self.runtime.variant("tree_attention"),
            )  # fmt: skip

        return attend

    def prefill_attention(self, forest: Forest, live: Tensor, homes: Tensor, pools: Sequence[Pool]) -> Attend:
        """The same without gradients, for a pass that has stored the live nodes' KV in their `homes` too."""
        return self.tree_attention(forest, live, homes, pools)

    def decode(
        self,
        layers: Sequence[DecoderLayer],
        stream: Tensor,
        x: Tensor,
        angles: Sequence[Angles],
        adapters: Tensor,
        store: Store,
        table: Tensor,
        lengths: Tensor,
        plan: Tensor,
    ) -> Tensor:
        """One token a row through all layers, from the residual stream and its norm to the final hidden states."""

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return self.decode_attention(q, store.pools[layer], table, lengths, plan, self.spec.windows[layer])

        for layer, own in zip(layers, angles, strict=True):
            stream, x = layer(self, stream, x, own, attend, adapters, store, None)
        return x

    @abstractmethod
    def head(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """From the few hidden states of a decode pass to fp32 logits, before the softcap."""

    @abstractmethod
    def sample(
        self, logits: Tensor, uniform: Tensor, temperatures: Tensor,
        top_k: Tensor | None = None, top_p: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """A token for each row and its log-prob, as `sample_tokens` gives them."""
