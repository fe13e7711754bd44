"""What ptxas makes of the kernel of LoRA's backward pass on Hopper."""

import pytest
import torch

from binac_kernels.attention import tiles
from tests.kernels.aot import Recorder, compile_ahead
from tests.kernels.round_trips import disassemble

pytest.importorskip("triton")
from binac_kernels.layer import linear_triton


def test_its_matrix_products_are_not_serialised_in_any_variant(monkeypatch):
    """Where ptxas serialises them, it waits after every instruction instead of once for each of the two products."""
    records = []
    for module in (tiles, linear_triton):
        monkeypatch.setattr(module, "chip", lambda _: tiles.Chip(True, 132))
    monkeypatch.setattr(linear_triton, "products_kernel", Recorder(linear_triton.products_kernel, records, (90,)))
    monkeypatch.setattr(linear_triton, "sums_kernel", Recorder(linear_triton.sums_kernel, []))
    grad, low, b = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(2, 32768), (2, 32), (16, 32768)])
    for backend in ("triton", "triton:products=1", "triton:products=2", "triton:products=3", "cautious"):
        linear_triton.low_rank_backward(grad, low, b, [16384, 16384], 1.0, low, b.float(), backend)
    for report in compile_ahead([launch for launch, _ in records]):
        code = " ".join(disassemble(report.cubin).values())
        assert report.fits and code.count("HGMMA") >= 16 and code.count("WARPGROUP.DEPBAR") <= 4, report
