"""Matrix products whose result stays in fp32. They write to `out`, so autocast leaves them alone."""

import torch
from torch import Tensor

from binac_kernels import cpu


def operand_dtype(a: Tensor, b: Tensor, backend: str) -> torch.dtype:
    """What `gemm` multiplies them in. On a CPU, only our own GEMM takes bf16 to an fp32 result."""
    ours = a.is_cpu and a.dtype == b.dtype == torch.bfloat16 and backend != "torch"
    return a.dtype if a.is_cuda or ours else torch.float32


def gemm(a: Tensor, b: Tensor, out: Tensor, backend: str, accumulate: bool = False) -> Tensor:
    """Write or add `a @ b` to the fp32 `out`."""
    dtype = operand_dtype(a, b, backend)
    a, b = a.to(dtype), b.to(dtype)
    if a.is_cpu and backend != "torch":
        cpu.matmul(a, b, out, accumulate)
        return out
    if a.dtype == torch.float32:
        return torch.addmm(out, a, b, out=out) if accumulate else torch.mm(a, b, out=out)
    if accumulate:
        return torch.addmm(out, a, b, out_dtype=torch.float32, out=out)
    return torch.mm(a, b, out_dtype=torch.float32, out=out)
