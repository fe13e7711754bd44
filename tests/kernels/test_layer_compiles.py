"""The layer's kernels compile without spills at real models' widths, as their launchers call them."""

import pytest
import torch

from binac_kernels import LoraLinear, add_norm, gated_activation, qkv_rotary
from binac_kernels.attention.tiles import Chip
from tests.kernels.aot import REGISTER_LIMIT, Recorder, compile_ahead

pytest.importorskip("triton")
from binac_kernels.layer import gate_triton, linear_triton, norm_triton, qkv_triton
from tests.kernels.round_trips import disassemble, round_trips

KERNELS = {
    gate_triton: ["gate_kernel"],
    norm_triton: ["add_norm_kernel", "add_norm_backward_kernel"],
    qkv_triton: ["qkv_kernel", "qkv_backward_kernel"],
    linear_triton: ["products_kernel", "sums_kernel"],
}
# hidden, intermediate, heads, KV heads, head size, whether updates and heads have norms, activation, rank
GEMMA_2B = 2048, 16384, 8, 1, 256, False, "gelu_tanh", 16
EVERY_OPTION = 2304, 9216, 16, 8, 128, True, "silu", 32
MOST_TRIPS = {"add_norm_kernel": 4, "gate_kernel": 5, "qkv_kernel": 8}  # in decode, on sm_90


def call_every_op(hidden, wide, heads, kv_heads, size, norms, activation, rank, tokens=2, slots=4):
    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    def project(adapter, *splits):
        linear = LoraLinear(zeros(sum(splits), 16), splits=splits, rank=rank, slots=slots)
        linear.load(1, zeros(len(splits) * rank, 16), zeros(sum(splits), rank))
        return linear(zeros(tokens, 16).requires_grad_(torch.is_grad_enabled()), adapter, backend="triton")

    turns, pool = torch.zeros(tokens, size // 2), zeros(4, kv_heads, size)
    rows = torch.zeros(2, tokens, dtype=torch.int32)[1]  # its alignment depends on the tokens
    for adapter, store in [(1, None), (rows, (pool, pool, rows))]:
        with torch.set_grad_enabled(store is None):
            qkv = project(adapter, heads * size, kv_heads * size, kv_heads * size)
            weights, post = ((zeros(size), zeros(size)), zeros(hidden)) if norms else (None, None)
            update = project(adapter, hidden)
            outputs = [
                *qkv_rotary(qkv, turns, turns, heads, kv_heads, weights=weights, store=store, backend="triton"),
                *add_norm(zeros(tokens, hidden), update, zeros(hidden), update_weight=post, backend="triton"),
                gated_activation(project(adapter, wide, wide), activation, backend="triton"),
            ]  # fmt: skip
            if store is None:
                torch.autograd.backward(outputs, [torch.zeros_like(out) for out in outputs])


def decodes(launch):
    return "choice_ptr" in launch.signature


def record(monkeypatch, arch, model, **options):
    records = []
    with monkeypatch.context() as patch:
        patch.setattr(linear_triton, "chip", lambda device: Chip(arch == 90, 132))
        for module, names in KERNELS.items():
            for name in names:
                patch.setattr(module, name, Recorder(getattr(module, name), records, (arch,)))
        call_every_op(*model, **options)
    return [launch for launch, _ in records]


@pytest.mark.parametrize(("arch", "model"), [(90, GEMMA_2B), (89, GEMMA_2B), (90, EVERY_OPTION), (89, EVERY_OPTION)])
def test_every_launch_fits_without_spills(monkeypatch, arch, model):
    launches = record(monkeypatch, arch, model)
    assert {launch.kernel for launch in launches} == {name for names in KERNELS.values() for name in names}
    reports = compile_ahead(launches)
    assert [report for report in reports if report.spills or not report.fits] == []
    norms = [report for report in reports if "add_norm" in report.launch.kernel and not decodes(report.launch)]
    assert [REGISTER_LIMIT // (report.threads * report.registers) >= 2 for report in norms] == [True, True]


def test_decode_kernels_wait_for_few_trips_to_memory_whatever_the_slots(monkeypatch):
    models = [(GEMMA_2B, 2), (GEMMA_2B, 4), (GEMMA_2B, 16), (EVERY_OPTION, 4)]
    launches = [launch for model, slots in models for launch in record(monkeypatch, 90, model, slots=slots)]
    reports = compile_ahead(list(filter(decodes, launches)))
    assert len(reports) == len(models) * len(MOST_TRIPS)
    for report in reports:
        sizes = report.launch.constexprs
        # The only loop is over ranks: `add_norm` takes 16 of one slot's at a time, and the others 128 of all slots'.
        turns = sizes["RANK"] // 16 if "norm" in report.launch.kernel else sizes["SLOTS"] * sizes["RANK"] // 128
        assert 0 < round_trips(disassemble(report.cubin), turns) <= MOST_TRIPS[report.launch.kernel], report
        assert report.fits and not report.spills


@pytest.mark.parametrize(
    ("code", "trips"),
    [
        ("LDG.E R4, [R2.64]; LDG.E R5, [R2.64+0x4]; FADD R6, R4, R5", 1),
        ("LDG.E.64 R4, [R2.64]; @P0 LDG.E R6, desc[UR4][R4.64]", 2),
        ("LDG.E.128 R4, [R2.64]; FADD R9, R7, R7; LDG.E R8, [R2.64]", 2),
        ("LDG.E R5, [R2.64]; STS.128 [R0], R4; LDG.E R8, [R2.64]", 2),
        ("LDG.E R4, [R2.64]; MOV UR4, URZ; LDG.E R8, [R2.64]", 1),
        ("MOV R6, RZ; LDG.E R4, [R2.64]; FADD R6, R6, R4; @P0 BRA 0x1; LDG.E R8, [R2.64]", 3 + 1),
    ],
)
def test_the_count_of_trips(code, trips):
    assert round_trips(dict(enumerate(code.split("; "))), turns=3) == trips


def test_no_recompilation_as_the_tokens_change(monkeypatch):
    first, *others = (record(monkeypatch, 90, GEMMA_2B, tokens=tokens) for tokens in (2, 1, 16, 333))
    assert others == [first] * 3
