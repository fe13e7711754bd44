"""The dispatch mode that sees every op: it checks the inputs, runs or records the op, and places the results."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from threading import Thread
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from sim import rules, transfers
from sim.graphs import Graph
from sim.memory import ON_HOST, Place, place_of, poison, put, tensors_in
from sim.state import device

aten = torch.ops.aten
UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
requested: ContextVar[Place | None] = ContextVar("requested", default=None)  # by the factory that is being called


class Simulation(TorchDispatchMode):
    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs = list(tensors_in((args, kwargs)))
        if types or (not inputs and any(isinstance(argument, Tensor) for argument in args)):  # fake or meta
            return op(*args, **kwargs)
        places = {place_of(tensor) for tensor in inputs}
        if Place.DEVICE in places and Place.UNKNOWN in places:
            for tensor in inputs:
                if place_of(tensor) is Place.UNKNOWN and tensor.ndim:
                    put(tensor, Place.DEVICE)
        if _is_composite(op):
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if _is_custom(op):
            with self:
                key = DispatchKey.CUDA if Place.DEVICE in places else DispatchKey.CPU
                return op.redispatch(DispatchKeySet(key), *args, **kwargs)
        if op is aten.copy_.default and Place.DEVICE in places and not places.isdisjoint(ON_HOST):
            return transfers.copy(*args, **kwargs)
        if _is_view(op):
            return op(*args, **kwargs)
        return _launch(op, args, kwargs, inputs, places)


def install() -> None:
    """A mode belongs to one thread, so each new thread enters one too."""
    start = Thread._bootstrap_inner  # type: ignore[attr-defined]

    def start_simulated(thread: Thread) -> None:
        with Simulation():
            start(thread)

    Thread._bootstrap_inner = start_simulated  # type: ignore[attr-defined]
    Simulation().__enter__()


def _launch(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor], places: set) -> Any:
    place = requested.get() or _place_of_result(places)
    if (named := kwargs.get("device")) is not None and named.type == "cuda":
        kwargs, place = kwargs | {"device": torch.device("cpu")}, Place.DEVICE
    if Place.DEVICE in places:
        rules.check(op, args, kwargs, inputs)
    elif Place.PINNED in places and op.overloadpacket not in UNINITIALISED:
        for tensor in inputs:
            transfers.require_arrived(tensor)

    allocates_only = op.overloadpacket in UNINITIALISED
    if place is Place.DEVICE and not allocates_only:
        device.counts["ops"] += 1
    if device.capturing is not None and place not in ON_HOST and not allocates_only:
        return _record(device.capturing, op, args, kwargs, place)
    result = rules.compute(op, args, kwargs)
    for tensor in _fresh(result, inputs):
        put(tensor, place)
        if allocates_only and place is Place.DEVICE:
            poison(tensor)
    return result


def _record(graph: Graph, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], place: Place) -> Any:
    """Nothing runs in a capture: the results take their shapes from the meta device, and their values from a replay."""
    if place is Place.UNKNOWN and op is aten.scalar_tensor.default:  # a Python number, on its way into another op
        return put(op(*args, **kwargs), place)
    originals: dict[int, Tensor] = {}

    def to_meta(tensor: Tensor) -> Tensor:
        meta = aten.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(meta)] = tensor
        return meta

    def from_meta(meta: Tensor) -> Tensor:
        if id(meta) in originals:
            return originals[id(meta)]
        return put(poison(aten.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="cpu")), Place.DEVICE)

    meta_args, meta_kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
    if any(argument.name == "device" for argument in op._schema.arguments):
        meta_kwargs["device"] = torch.device("meta")
    result = tree_map_only(Tensor, from_meta, rules.compute(op, meta_args, meta_kwargs))
    graph.record(_replay, op, args, kwargs, result)
    return result


def _replay(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: object) -> None:
    for target, value in zip(tensors_in(result), tensors_in(rules.compute(op, args, kwargs)), strict=True):
        if target.data_ptr() != value.data_ptr():
            target.copy_(value)


def _place_of_result(places: set[Place | None]) -> Place:
    if Place.DEVICE in places:
        return Place.DEVICE
    return Place.UNKNOWN if places.isdisjoint(ON_HOST) else Place.HOST


def _fresh(result: object, inputs: list[Tensor]) -> list[Tensor]:
    known = {id(tensor.untyped_storage()) for tensor in inputs}
    return [tensor for tensor in tensors_in(result) if id(tensor.untyped_storage()) not in known]


@cache
def _is_view(op: OpOverload) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags or op is aten._unsafe_view.default


@cache
def _is_composite(op: OpOverload) -> bool:
    """Autograd splits such an op into others before a mode sees it, but not inside a custom op or in inference mode."""
    return _has_kernel(op, "CompositeImplicitAutograd") and not _has_kernel(op, "CPU")


@cache
def _is_custom(op: OpOverload) -> bool:
    return op.name() in torch._library.custom_ops.OPDEFS


def _has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
