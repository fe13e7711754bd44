"""Tree attention as one call of a library's attention for sequences of unequal lengths.

The live rows are cut into chains, in which each row is the child of the one before. A chain's keys are the whole path
to its last row. The libraries align a causal mask at the last query and the last key, which is what a chain needs.
"""

from inspect import signature
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from binac_kernels.attention.layout import TreeLayout
from binac_kernels.attention.tree_torch import all_keys

BACKENDS = ("flash-attn", "varlen")


class Chains(NamedTuple):
    keys: Tensor  # of all chains, end to end, as rows of `all_keys`
    query_bounds: Tensor  # int32 [chains + 1]
    key_bounds: Tensor
    most_queries: int
    most_keys: int


_chains = WeakTensorKeyDictionary()  # by a layout's positions: finding them waits for the device, so layers share them


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context: tuple[Tensor, Tensor] | None,
    layout: TreeLayout,
    scale: float,
    softcap: float | None,
    window: int | None,
    backend: str,
) -> Tensor:
    if not len(q):
        return q.clone()
    if layout.positions not in _chains:
        _chains[layout.positions] = _find_chains(layout)
    keys, *sizes = _chains[layout.positions]
    # They are gathered from fp32, so that the gradients of a key's copies are added in fp32.
    k, v = (x[keys].to(q.dtype) for x in all_keys(k, v, context, layout))
    reach = -1 if window is None else window - 1
    if backend == "flash-attn":
        from flash_attn import flash_attn_varlen_func

        options = {"softmax_scale": scale, "softcap": softcap or 0.0, "causal": True, "deterministic": True}
        return flash_attn_varlen_func(q, k, v, *sizes, window_size=(reach, 0), **options)

    from torch.nn.attention.varlen import varlen_attn

    if softcap is not None:
        raise ValueError("torch's varlen attention has no softcap")
    grouped = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}  # implied in torch 2.11
    return varlen_attn(q, k, v, *sizes, scale=scale, window_size=(reach, 0), **grouped)  # type: ignore[arg-type, return-value]


def _find_chains(layout: TreeLayout) -> Chains:
    # In depth-first order, a row that some later row sees has the next one as its child.
    rows = torch.arange(len(layout.ends), device=layout.ends.device)
    last = (layout.ends == rows + 1).nonzero()[:, 0]
    lengths = layout.positions[last].long() + 1
    query_bounds, key_bounds = F.pad(last + 1, (1, 0)), F.pad(lengths.cumsum(0), (1, 0))
    shifts = (layout.path_starts[last] - key_bounds[:-1]).repeat_interleave(lengths)
    keys = layout.path_keys[shifts + torch.arange(len(shifts), device=rows.device)]
    return Chains(keys, query_bounds.int(), key_bounds.int(), int(query_bounds.diff().max()), int(lengths.max()))
