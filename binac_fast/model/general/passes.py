"""The `Pass` that takes the place of a transformers model's attention and head, and the means to put it there."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from binac_fast.errors import UserError

Change = tuple[object, str, object]  # an object, the name of an attribute, and its value for the time being

UNMASKED, MASKED = "binac", "binac_masked"  # attention implementations. For the first, transformers builds no mask
_ABSENT = object()


class Pass(ABC):
    """One forward pass over T tokens. It stays in force while a checkpoint replays a layer."""

    masked: ClassVar[bool] = False  # whether transformers asks `mask` for the masks that it hands to the layers
    recurrence: Any = None  # how the tokens follow each other, for a model with recurrent layers

    @abstractmethod
    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        """Compute an attention module's output [T, Hq, Dv] from q [T, Hq, D], k [T, Hkv, D] and v [T, Hkv, Dv]."""

    def head(self, head: nn.Linear, hidden: Tensor) -> Tensor:
        """Keep the head's input [T, H] as `hidden`, and return what the model is to take for its logits."""
        self.hidden = hidden
        return hidden.new_empty(1, 0, head.out_features)

    def mask(self, **arguments: Any) -> Tensor:
        """Return an empty mask, on which any attention but ours fails before it can mix two branches."""
        return torch.empty(0, 0, 0, 0, dtype=torch.bool, device=arguments.get("device"))


_current: ContextVar[Pass] = ContextVar("pass")
current: Callable[[], Any] = _current.get


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if len(query) != 1:
        raise UserError("its attention rearranges the tokens into batches")
    q, k, v = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    return current().attend(module, q, k, v, attention_mask, options)[None], None


AttentionInterface.register(UNMASKED, _attend)
AttentionInterface.register(MASKED, _attend)
AttentionMaskInterface.register(MASKED, lambda **arguments: current().mask(**arguments))


@contextmanager
def in_force(to: Pass) -> Iterator[None]:
    token = _current.set(to)
    try:
        yield
    finally:
        _current.reset(token)


def own_forward(module: nn.Module) -> str:
    """The name of the module's own `forward`, which accelerate's hook for devices and offloading moves aside."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


@contextmanager
def changed(changes: Iterable[Change]) -> Iterator[None]:
    """Set attributes of instances, and put back what they were."""
    before = []
    try:
        for owner, name, value in changes:
            before.append((vars(owner), name, vars(owner).get(name, _ABSENT)))
            vars(owner)[name] = value
        yield
    finally:
        for attributes, name, value in reversed(before):
            attributes[name] = value
            if value is _ABSENT:
                del attributes[name]
