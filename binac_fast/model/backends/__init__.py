"""The kernels that the packed decoder runs on. It chooses one set of them when it loads."""

from binac_fast.model.backends.base import ModelBackend
from binac_fast.model.backends.fused import FusedBackend
from binac_fast.model.backends.native import NativeBackend
from binac_fast.model.families import ModelSpec
from binac_fast.model.runtime import Runtime

__all__ = ["ModelBackend", "choose_backend"]


def choose_backend(spec: ModelSpec, runtime: Runtime) -> ModelBackend:
    return (NativeBackend if spec.runs_natively(runtime) else FusedBackend)(spec, runtime)
