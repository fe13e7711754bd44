"""A decoder of full size on the meta device."""

import torch
from torch import Tensor

from bench.ledger.device import META
from bench.ledger.passes import ADAPTERS, Passes, Sizes
from binac_fast.model.families import ModelSpec
from binac_fast.model.packed import PackedDecoder
from binac_fast.model.runtime import Runtime
from binac_kernels.backend import Backend


class _NoWeights:
    def __init__(self, biased: bool) -> None:
        self._biases = ("q_proj.bias", "k_proj.bias", "v_proj.bias") if biased else ()

    def __contains__(self, name: str) -> bool:
        return name.endswith((".weight", *self._biases))

    def read(self, name: str, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=META)


def meta_passes(
    spec: ModelSpec, sizes: Sizes, backend: Backend = "auto", biased: bool = False, adapters: int = ADAPTERS
) -> Passes:
    """Within `meta_device`. `biased` gives q, k and v a bias."""
    return Passes(PackedDecoder(spec, _NoWeights(biased), Runtime(META, torch.bfloat16, backend)), sizes, adapters)
