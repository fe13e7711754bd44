"""The kernels that the packed decoder runs on. It chooses one set of them when it loads."""

from binac_fast.model.backends.base import ModelBackend
from binac_fast.model.backends.fused import FusedBackend
from binac_fast.model.backends.native import NativeBackend
from binac_fast.model.families import ModelSpec
from binac_fast.model.runtime import Runtime

__all__ = ["ModelBackend", "choose_backend"]


def choose_backend(spec: ModelSpec, runtime: Runtime) -> ModelBackend:
    native = runtime.device.type == "cpu" and runtime.backend == "auto"
    native = native and not (spec.output_gate or spec.recurrent)  # the C++ layer has neither
    return (NativeBackend if native else FusedBackend)(spec, runtime)
