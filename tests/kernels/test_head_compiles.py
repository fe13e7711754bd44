"""The head's, the sampler's and the rotary kernels compile for real GPUs, as their launchers call them."""

import pytest
import torch

from binac_kernels import policy_loss, rotary, sample_tokens, token_logprobs
from tests.kernels.aot import Recorder, compile_ahead

pytest.importorskip("triton")
from binac_kernels import rotary_triton
from binac_kernels.head import sampling_limits_triton, sampling_triton, steps_triton

KERNELS = [
    (steps_triton, "absorb_kernel"),
    (steps_triton, "finish_kernel"),
    (sampling_triton, "sum_kernel"),
    (sampling_triton, "pick_kernel"),
    (sampling_limits_triton, "tally_kernel"),
    (sampling_limits_triton, "cut_kernel"),
    (rotary_triton, "rotary_kernel"),
]


def call_every_op():
    hidden = torch.zeros(2, 16, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.zeros(32, 16, dtype=torch.bfloat16, requires_grad=True)
    targets, row = torch.tensor([0, 1]), torch.zeros(2)
    for softcap in (None, 30.0):
        for rows in (hidden, hidden.detach()):
            token_logprobs(rows, weight, targets, softcap=softcap, backend="triton")[0].sum().backward()
            policy_loss(rows, weight, targets, row, row, softcap=softcap, backend="triton")
        for temperature in (0, 1, row):
            sample_tokens(torch.zeros(2, 256_000), row, temperature, softcap, backend="triton")
    sample_tokens(torch.zeros(2, 256_000), row, row, 30.0, top_k=row, top_p=row, backend="triton")
    for heads, size in [(9, 64), (16, 128), (1, 256)]:
        table = torch.zeros(2, size // 2)
        rotary(torch.zeros(2, heads, size, dtype=torch.bfloat16), table, table, backend="triton")


@pytest.fixture
def records(monkeypatch):
    records = []
    for module, name in KERNELS:
        monkeypatch.setattr(module, name, Recorder(getattr(module, name), records))
    return records


def test_the_sampler_has_one_specialisation_of_each_kernel_whatever_the_rows(records):
    for rows in (1, 2, 3, 16):
        uniform, temperatures, top_k, top_p = torch.zeros(4, rows)
        sample_tokens(torch.zeros(rows, 50_000), uniform, temperatures, top_k=top_k, top_p=top_p, backend="triton")
    assert len({repr(launch) for launch, _ in records}) == 4


def test_every_launch_fits_without_spills(records):
    call_every_op()
    launches = list({repr(launch): launch for launch, _ in records}.values())
    assert {launch.kernel for launch in launches} == {name for _, name in KERNELS}
    assert [report for report in compile_ahead(launches) if report.spills or not report.fits] == []
