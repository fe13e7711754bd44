"""One op against torch in fp32, on the same random inputs, in every form in which a run calls it.

Only that op runs on the kernels under test, and nothing passes from one op to the next. So a fault names its op, and
rounding does not build up, which lets the limit be tight.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from binac_fast.engine.self_check.check import Check
from binac_fast.engine.self_check.general_cases import GeneralCases
from binac_fast.engine.self_check.inputs import Workload
from binac_fast.engine.self_check.packed_cases import PackedCases
from binac_fast.model.families import ModelSpec
from binac_fast.model.runtime import Runtime
from binac_kernels.backend import Backend

LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.03}  # of the relative error; bf16's rounding gives under 0.01
BLOCK_ROWS = 128  # the error is that of the worst block, so that a fault in one tile is not lost among the others


def compare_op(op: str, variant: Backend, work: Workload, runtime: Runtime) -> Iterator[Check]:
    tested = runtime if variant == "auto" else replace(runtime, backend="torch", variants={op: variant})
    exact = replace(runtime, dtype=torch.float32, backend="torch", variants={})
    limit = LIMITS[torch.float32 if op == "sample" else runtime.dtype]  # logits are always fp32
    cases = PackedCases if isinstance(work.spec, ModelSpec) else GeneralCases
    with torch.enable_grad():
        for ours, theirs in zip(*(getattr(cases(work, on), op)() for on in (tested, exact)), strict=True):
            errors = torch.stack([_error(ours[name].detach(), theirs[name].detach()) for name in theirs])
            yield from (Check(name, error, limit) for name, error in zip(theirs, errors.tolist(), strict=True))


def _error(ours: Tensor, exact: Tensor) -> Tensor:
    """Return the worst block's error, relative to that block's norm or to the mean block's if that is larger."""

    def by_block(values: Tensor) -> Tensor:
        squares = values.float().reshape(len(values), -1).square().sum(1)
        return F.pad(squares, (0, -len(squares) % BLOCK_ROWS)).view(-1, BLOCK_ROWS).sum(1)

    sizes = by_block(exact)
    return (by_block(ours.float() - exact) / sizes.maximum(sizes.mean())).amax().sqrt()
