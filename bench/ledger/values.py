"""The contents of the integer, boolean and uploaded tensors on the meta device, which say what kernels read."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map


def on_device(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_meta]


class HostValues:
    """An upload also runs on twins in host memory, and so does an op with known inputs and no float result."""

    def __init__(self) -> None:
        self._twins: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()

    def known(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._twins

    def read(self, tensor: Tensor) -> Tensor:
        """Zeros where the contents are unknown."""
        if not self.known(tensor):
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
        twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return twin.set_(self._twins[tensor.untyped_storage()], tensor.storage_offset(), tensor.shape, tensor.stride())

    def write(self, tensor: Tensor, contents: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._twins:
            self._twins[storage] = torch.zeros(storage.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
        self.read(tensor).copy_(contents)

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        def twin(leaf: Any) -> Any:
            if isinstance(leaf, torch.device):
                return torch.device("cpu")
            return self.read(leaf) if isinstance(leaf, Tensor) and leaf.is_meta else leaf

        return op(*tree_map(twin, args), **tree_map(twin, kwargs))

    def follow(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        outputs, copies = on_device(result), op is torch.ops.aten.copy_.default
        inputs = on_device((args[copies:], kwargs))
        followed = (copies and not inputs) or not any(output.is_floating_point() for output in outputs)
        if followed and all(map(self.known, inputs)):
            for output, contents in zip(outputs, tree_leaves(self.run(op, args, kwargs)), strict=False):
                self.write(output, contents)
        else:
            for output in outputs:
                self._twins.pop(output.untyped_storage(), None)
