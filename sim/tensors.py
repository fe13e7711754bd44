"""The tensor methods and factories that name a device, replaced by ones that read and set a storage's place."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import _disable_current_modes

from sim import transfers
from sim.dispatch import requested
from sim.memory import Place, TensorBase, is_real, on_device, place_of, put

CUDA = torch.device("cuda", 0)
FACTORIES = "empty empty_strided zeros ones full arange linspace eye rand randn randint randperm scalar_tensor"
LIKE_FACTORIES = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like"
NEW_METHODS = "new_empty new_empty_strided new_zeros new_ones new_full"


class Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, place: Place, options: dict[str, Any], non_blocking: bool) -> Tensor:
        ctx.source = tensor.device, tensor.dtype
        pinned = place is Place.HOST and non_blocking
        target = torch.empty_like(tensor, device=place.value, pin_memory=pinned, **options)
        return target.copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad.to(*ctx.source), None, None, None


class Generator(torch.Generator):
    def __new__(cls, device: object = "cpu") -> "Generator":
        return super().__new__(cls)

    def __init__(self, device: object = "cpu") -> None:
        pass


def to(self: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    target, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    options = {"dtype": dtype or self.dtype, "memory_format": layout or torch.preserve_format}
    if target is None or target.type == "meta" or not is_real(self):
        return TensorBase.to(self, *args, copy=copy, **kwargs)
    if place_of(self) is Place.UNKNOWN:
        put(self, Place(target.type))
    if self.device.type == target.type:
        return TensorBase.to(self, copy=copy, **options)
    return Move.apply(self, Place(target.type), options, non_blocking)


def pin_memory(self: Tensor) -> Tensor:
    if on_device(self):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return self if self.is_pinned() else put(self.clone(), Place.PINNED)


def numpy(self: Tensor, *, force: bool = False) -> Any:
    if on_device(self) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    host = self.cpu()
    with _disable_current_modes():
        return TensorBase.numpy(host, force=force)


def tolist(self: Tensor) -> Any:
    host = self.cpu() if on_device(self) else self
    transfers.require_arrived(host)
    with _disable_current_modes():
        return TensorBase.tolist(host)


def new_tensor(self: Tensor, data: object, dtype: Any = None, device: Any = None, **kwargs: Any) -> Tensor:
    return torch.tensor(data, dtype=dtype or self.dtype, device=self.device if device is None else device, **kwargs)


def _default_device() -> torch.device:
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), torch.device("cpu"))


def _device_type(device: Any, default: torch.device) -> str:
    return "cuda" if isinstance(device, int) else torch.device(device or default).type


def _factory(original: Callable[..., Tensor], like: bool) -> Callable[..., Tensor]:
    @wraps(original)
    def make(*args: Any, device: Any = None, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        model = kwargs["out"] if kwargs.get("out") is not None else args[0] if like else None
        kind = _device_type(device, _default_device() if model is None else model.device)
        if kind == "meta":
            return original(*args, device=kind, **kwargs)
        if pin_memory and kind == "cuda":
            raise RuntimeError("Only dense CPU tensors can be pinned")
        place = Place.PINNED if pin_memory else Place(kind)
        token = requested.set(place)
        try:
            tensor = original(*args, device="cpu", **kwargs)
        finally:
            requested.reset(token)
        return put(tensor, place) if is_real(tensor) and "out" not in kwargs else tensor

    return make


def _from_data(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Python's data is gathered on the host, and then copied."""

    @wraps(original)
    def make(data: Any, *args: Any, device: Any = None, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        kind = _device_type(device, data.device if isinstance(data, Tensor) else _default_device())
        tensor = original(data, *args, device="meta" if kind == "meta" else "cpu", **kwargs)
        if pin_memory:
            return tensor.pin_memory()
        if kwargs.get("requires_grad"):
            return tensor.detach().to(kind).requires_grad_()
        return tensor.to(kind) if is_real(tensor) else tensor

    return make


def _keeping_place(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def deepcopy(self: Tensor, memo: dict) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad) if on_device(self) else original(self, memo)

    return deepcopy


def install() -> None:
    _device_constructors()  # caches torch's own factories, which `with torch.device(...)` must go on recognising
    for name in FACTORIES.split() + LIKE_FACTORIES.split():
        setattr(torch, name, _factory(getattr(torch, name), like=name.endswith("_like")))
    for name in ("tensor", "as_tensor", "asarray"):
        setattr(torch, name, _from_data(getattr(torch, name)))
    vars(torch)["Generator"] = Generator
    methods = {name: _factory(getattr(Tensor, name), like=True) for name in NEW_METHODS.split()} | {
        "device": property(lambda self: CUDA if on_device(self) else TensorBase.device.__get__(self)),
        "is_cuda": property(on_device),
        "is_cpu": property(lambda self: TensorBase.is_cpu.__get__(self) and not on_device(self)),
        "get_device": lambda self: 0 if on_device(self) else -1,
        "is_pinned": lambda self: place_of(self) is Place.PINNED,
        "cpu": lambda self, **options: to(self, "cpu", **options),
        "cuda": lambda self, device=None, non_blocking=False: to(self, "cuda", non_blocking=non_blocking),
        "type_as": to,
        "record_stream": lambda self, stream: None,
        "__deepcopy__": _keeping_place(Tensor.__deepcopy__),
    }
    for name, method in (methods | {f.__name__: f for f in (to, pin_memory, numpy, tolist, new_tensor)}).items():
        setattr(Tensor, name, method)
