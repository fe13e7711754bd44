"""The gated delta rule on runs of unequal lengths, as one call of fla-core's chunked kernels."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from binac_kernels.recurrent.layout import Stage

# Below this, fla-core refuses its backward pass on Hopper, which would be wrong, and warns of faults on Blackwell.
LEAST_TRITON = "3.7.1"


@cache
def fla_obstacle(device: torch.device) -> str | None:
    """Return why fla-core's kernels cannot train on this device, or None if they can."""
    if device.type != "cuda":
        return "fla-core needs a GPU"
    if find_spec("fla") is None:
        return "fla-core is not installed: pip install 'binac-fast[fla]'"
    import triton

    if torch.cuda.get_device_capability(device) >= (9, 0) and TorchVersion(triton.__version__) < LEAST_TRITON:
        return f"fla-core needs Triton {LEAST_TRITON} or newer on this GPU, and {triton.__version__} is installed"
    return None


def run(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, stage: Stage
) -> tuple[Tensor, Tensor]:
    """Return a stage's outputs [L, Hv, V], and its runs' last states [R, Hv, K, V]."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    out, last = chunk_gated_delta_rule(
        q[None],
        k[None],
        v[None],
        g=g[None],
        beta=beta[None],
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=stage.bounds,
        cu_seqlens_cpu=stage.host_bounds,
    )
    return out[0], last
