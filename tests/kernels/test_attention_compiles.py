"""What can be known about the attention kernels on a GPU without having one."""

import math
from dataclasses import replace

import pytest
import torch

from tests.kernels.aot import ARCHS, SPILL_LIMIT, compile_ahead
from tests.kernels.attention_launches import record

HEADS = {64: (9, 3), 128: (32, 8), 256: (8, 1)}


def products(records):
    return [launch for launch, _ in records if "BLOCK_M" in launch.constexprs]


def assert_sound(report):
    assert report.fits, report
    assert report.spills <= SPILL_LIMIT, report
    # wgmma needs 64 rows, which a decode block of few query heads does not have.
    rows = report.launch.constexprs.get("BLOCK_N" if report.launch.kernel == "dkv_kernel" else "BLOCK_M", 0)
    assert report.wgmma == (report.arch == 90 and rows >= 64), report


@pytest.mark.parametrize("arch", ARCHS)
def test_every_tile_with_context_softcap_and_window(arch):
    launches = [x for size, heads in HEADS.items() for x in products(record(arch, size, heads=heads, options=True))]
    for report in compile_ahead(launches):
        assert_sound(report)


def test_gemma_2b_on_hopper_spills_nothing():
    for report in compile_ahead([launch for launch, _ in record(90, 256)]):
        assert_sound(report)
        assert report.spills == 0, report


def test_fp32_fits_the_smallest_chip():
    for report in compile_ahead(products(record(89, 256, dtype=torch.float32, options=True))):
        assert report.fits, report


def test_fp32_is_not_rounded_to_tf32():
    """With 64 rows Hopper would run a TF32 product as wgmma."""
    launches = products(record(90, 16, dtype=torch.float32))
    tall = [replace(x, constexprs=x.constexprs | {"BLOCK_M": 64, "BLOCK_N": 64}) for x in launches]
    assert not any(report.wgmma for report in compile_ahead(tall))


def test_no_recompilation_as_sizes_change():
    first, *others = (
        [launch for launch, _ in record(90, 128, options=True, prefix=prefix, batch=batch)]
        for prefix, batch in [(1024, 64), (1, 1), (333, 7)]
    )
    assert others == [first, first]


def test_one_kv_head_fills_an_h100():
    programs = {launch.kernel: math.prod(grid) for launch, grid in record(90, 256, heads=(8, 1), batch=64)}
    assert min(programs.values()) >= 132
