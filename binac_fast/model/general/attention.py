"""A transformers model's attention modules, computed by our ops."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from binac_fast.model.decoder import Pool
from binac_fast.model.runtime import Attention
from binac_kernels import TreeLayout, decode_attention, tree_attention
from binac_kernels.attention.checks import MAX_HEAD_SIZE
from binac_kernels.attention.tree_library import BACKENDS
from binac_kernels.backend import Backend, uses_triton

SINKS = "s_aux"  # transformers' name for the option


class Site(NamedTuple):
    """One attention module. The ops take q, k and v of one size, so the narrower ones are padded with zeros."""

    shape: Attention
    pool: int  # the index of the pool that holds its keys and values
    writes: bool  # it does not if it reads an earlier layer's keys and values

    def padded(self, x: Tensor) -> Tensor:
        missing = self.shape.head_size - x.shape[2]
        return F.pad(x, (0, missing)) if missing else x

    def on_forest(
        self, q: Tensor, k: Tensor, v: Tensor, layout: TreeLayout, pool: Pool | None,
        sinks: Tensor | None, backend: Backend,
    ) -> Tensor:  # fmt: skip
        options = self._options(q, sinks, "torch" if sinks is not None and backend in BACKENDS else backend)
        return _cut(tree_attention(self.padded(q), self.padded(k), self.padded(v), layout, context=pool, **options), v)

    def on_rows(
        self, q: Tensor, v: Tensor, pool: Pool, rows: tuple[Tensor, Tensor, Tensor],
        sinks: Tensor | None, backend: Backend,
    ) -> Tensor:  # fmt: skip
        """`rows` are the table, the lengths and the plan of `decode_attention`."""
        return _cut(decode_attention(self.padded(q), *pool, *rows, **self._options(q, sinks, backend)), v)

    def _options(self, q: Tensor, sinks: Tensor | None, backend: Backend) -> dict[str, Any]:
        shape = self.shape
        if shape.head_size > MAX_HEAD_SIZE and uses_triton(backend, q):
            backend = "torch"
        options = {"scale": shape.scale, "softcap": shape.softcap, "window": shape.window}
        return {**options, "sinks": sinks, "backend": backend}


def _cut(out: Tensor, v: Tensor) -> Tensor:
    return out if out.shape[2] == v.shape[2] else out[..., : v.shape[2]].contiguous()
