"""The gated delta rule on a forest: each node's state goes on from its parent's."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from binac_kernels.autocast import without_autocast
from binac_kernels.backend import Backend, check_backend, uses_triton
from binac_kernels.checks import shape_of
from binac_kernels.recurrent import delta_fla, delta_torch
from binac_kernels.recurrent.layout import RecurrentLayout
from binac_kernels.recurrent.pools import check_pool, check_rows, gather


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    layout: RecurrentLayout,
    states: Tensor | None = None,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Return the live nodes' outputs [T, Hv, V], from q and k [T, Hk, K], v [T, Hv, V], and g and beta [T, Hv].

    With q and k scaled to length 1, a node takes its parent's state S [K, V] to `S' = exp(g)·S` and then to
    `S' + beta·k⊗(v − kᵀS')`. Its output is `qᵀS / √K` of the new state.

    `states`, fp32 [slots, Hv, K, V], holds the layout's sources and receives its targets. The backward pass computes
    the op again from its inputs, so the sources must stay as they are until then.

    `backend` may also be `fla`, for fla-core's kernels. CUDA tensors get those by default, where they can run.
    """
    check_rows(layout, q=q, k=k, v=v, g=g, beta=beta)
    if not (q.ndim == v.ndim == 3 and q.shape == k.shape and g.shape == beta.shape == v.shape[:2]):
        found = ", ".join(str(shape_of(x)) for x in (q, k, v, g, beta))
        raise ValueError(f"q and k must be [T, Hk, K], v [T, Hv, V], and g and beta [T, Hv], not {found}")
    if v.shape[1] % k.shape[1]:
        raise ValueError(f"the {v.shape[1]} value heads must be a multiple of the {k.shape[1]} key heads")
    check_pool("states", states, layout, (v.shape[1], k.shape[2], v.shape[2]), torch.float32)
    if backend != "fla":
        check_backend(backend)
    fla = backend == "fla" or (uses_triton(backend, v) and v.is_cuda and not delta_fla.fla_obstacle(v.device))
    if not len(v):
        return v.clone()
    inputs, run = (q, k, v, g, beta), delta_fla.run if fla else delta_torch.run

    def stages(*inputs: Tensor) -> Tensor:
        with without_autocast(inputs[0]):
            return _stages(run, inputs, layout, states if layout.slots > 1 else None)

    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return checkpoint(stages, *inputs, use_reentrant=False, preserve_rng_state=False)
    return stages(*inputs)


def _stages(
    run: Callable[..., tuple[Tensor, Tensor]], inputs: tuple[Tensor, ...], layout: RecurrentLayout, pool: Tensor | None
) -> Tensor:
    outputs, last = [], pool
    for stage in layout.stages:
        first = None if last is None else gather(last, stage.origins)
        out, last = run(*(gather(x, stage.rows) for x in inputs), first, stage)
        outputs.append(out)
        if pool is not None and len(stage.targets):
            pool.index_copy_(0, stage.targets, last[stage.stored])
    return gather(torch.cat(outputs), layout.outputs)
