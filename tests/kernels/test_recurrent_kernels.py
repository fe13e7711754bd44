"""The recurrent ops that have Triton kernels, against their definition in fp64, and through the compiler."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from binac_kernels import LoraLinear, pack_forest, split_projection
from binac_kernels.recurrent import convolve, recurrent_layout
from binac_kernels.recurrent.step import convolve_step, delta_step
from sim.launches import ARCHS
from tests.kernels.aot import Recorder, compile_ahead
from tests.kernels.head_cases import ON_GPU, ON_TRITON, assert_near

both = pytest.mark.parametrize(("device", "backend"), [("cpu", "torch"), ON_TRITON])
SLOTS = [3, 0, 1, 0]  # two rows are idle, and nothing may touch slot 2
BUSY = [0, 2]


def pool(*shape, device, dtype=torch.float32):
    held = torch.randn(4, *shape).to(device, dtype)
    held[0] = 0
    return held


def assert_only_the_rows_changed(after, before, expected, tolerance):
    assert_near(after[[3, 1]], expected[BUSY], tolerance)
    assert torch.equal(after[[0, 2]], before[[0, 2]])


def compare_convolution(channels, width, biased, silu, device, backend, dtype, tolerance):
    x, weight = torch.randn(4, channels + 3).to(device, dtype)[:, 3:], torch.randn(channels, width).to(device, dtype)
    bias = torch.randn(channels).to(device, dtype) if biased else None
    tails, slots = pool(width - 1, channels, device=device, dtype=dtype), torch.tensor(SLOTS, device=device).int()
    before = tails.clone()
    out = convolve_step(x, weight, bias, tails, slots, silu=silu, backend=backend)
    window = torch.cat([before[SLOTS], x[:, None]], 1).double()
    exact = F.conv1d(window.mT, weight.double()[:, None], bias.double() if biased else None, groups=channels)[..., 0]
    assert_near(out, F.silu(exact) if silu else exact, tolerance)
    assert_only_the_rows_changed(tails, before, window[:, 1:], 0)


def compare_delta_rule(key_heads, group, key_size, value_size, gated, device, backend, dtype, tolerance):
    heads = key_heads * group
    sizes = [key_heads * key_size] * 2 + [heads * value_size, heads, heads]
    q, k, v, a, b = torch.randn(4, sum(sizes)).to(device, dtype).split(sizes, 1)
    q, k, v = q.unflatten(1, (key_heads, -1)), k.unflatten(1, (key_heads, -1)), v.unflatten(1, (heads, -1))
    gates = -torch.rand(heads, device=device), 30 * torch.rand(heads, device=device) ** 4
    g, beta = gates[0].double() * F.softplus(a.double() + gates[1]), b.double().sigmoid()
    states, slots = pool(heads, key_size, value_size, device=device), torch.tensor(SLOTS, device=device).int()
    before, given = states.clone(), (a, b) if gated else (g.float(), beta.float())
    out = delta_step(q, k, v, *given, states, slots, gates=gates if gated else None, backend=backend)

    q, k = (x.double().repeat_interleave(group, 1) for x in (q, k))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    state = before[SLOTS].double() * g.exp()[..., None, None]
    state += torch.einsum("bhk,bhv,bh->bhkv", k, v - torch.einsum("bhk,bhkv->bhv", k, state), beta)
    assert_near(out, torch.einsum("bhk,bhkv->bhv", q, state) / key_size**0.5, tolerance)
    assert_only_the_rows_changed(states, before, state, 1e-5)


@both
@settings(max_examples=8)
@given(channels=st.sampled_from([1, 37, 600]), width=st.integers(2, 5), biased=st.booleans(), silu=st.booleans())
def test_the_convolution(device, backend, channels, width, biased, silu):
    torch.manual_seed(0)
    compare_convolution(channels, width, biased, silu, device, backend, torch.float32, 1e-5)


@both
@settings(max_examples=8)
@given(
    heads=st.sampled_from([(1, 1), (2, 1), (2, 2), (1, 3)]),
    sizes=st.sampled_from([(5, 3), (16, 24), (96, 40)]),
    gated=st.booleans(),
)
def test_the_delta_rule(device, backend, heads, sizes, gated):
    torch.manual_seed(0)
    compare_delta_rule(*heads, *sizes, gated, device, backend, torch.float32, 1e-5)


@pytest.mark.parametrize(("device", "backend"), [ON_TRITON])
@settings(max_examples=8)
@given(
    sequences=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), min_size=1, max_size=5),
    channels=st.sampled_from([3, 130]),
    width=st.integers(2, 5),
    biased=st.booleans(),
    silu=st.booleans(),
)
def test_the_convolution_on_a_forest(device, backend, sequences, channels, width, biased, silu):
    torch.manual_seed(0)
    forest, tails = pack_forest(sequences), pool(width - 1, channels, device=device)
    layout = recurrent_layout(forest, sources=torch.full((len(sequences),), 2), width=width, device=device)
    x, weight = torch.randn(channels, len(forest), device=device).T.requires_grad_(), torch.randn(channels, width)
    bias, upstream = torch.randn(channels) * biased, torch.randn(channels, len(forest)).T
    out = convolve(x, weight.to(device), bias.to(device) if biased else None, layout, tails, silu=silu, backend=backend)

    double, rows = x.detach().cpu().double().requires_grad_(), {}
    for path in map(forest.path, range(len(sequences))):
        line = torch.cat([tails[2].cpu(), double[path]]).T
        y = F.conv1d(line, weight.double()[:, None], bias.double(), groups=channels).T
        rows |= dict(zip(path.tolist(), F.silu(y) if silu else y, strict=True))
    exact = torch.stack([rows[node] for node in range(len(forest))])
    assert_near(out.cpu(), exact, 1e-5)
    (ours,), (theirs,) = torch.autograd.grad(out, x, upstream.to(device)), torch.autograd.grad(exact, double, upstream)
    assert_near(ours.cpu(), theirs, 1e-5)


def test_large_states_on_a_cpu():
    compare_delta_rule(1, 2, 128, 128, True, "cpu", "auto", torch.float32, 1e-5)


@pytest.mark.parametrize(("device", "backend"), ON_GPU)
def test_bf16(device, backend):
    compare_convolution(1100, 4, False, True, device, backend, torch.bfloat16, 1e-2)
    compare_delta_rule(2, 2, 128, 128, True, device, backend, torch.bfloat16, 1e-2)


def test_wrong_arguments_are_named():
    x, heads, g, slots = torch.zeros(2, 6), torch.zeros(2, 2, 3), torch.zeros(2, 2), torch.ones(2).int()
    with pytest.raises(ValueError, match=r"tails must be contiguous torch.float32 \[S, 3, 6\]"):
        convolve_step(x, torch.zeros(6, 4), None, torch.zeros(3, 4, 6), slots, silu=True)
    with pytest.raises(ValueError, match=r"states must be contiguous torch.float32"):
        delta_step(heads, heads, heads, g, g, torch.zeros(3, 2, 3, 3).bfloat16(), slots)
    with pytest.raises(ValueError, match=r"beta must be \[2, 2\], not \[2, 6\]"):
        delta_step(heads, heads, heads, g, x, torch.zeros(3, 2, 3, 3), slots)


def test_the_kernels_compile_without_spills_at_the_sizes_of_qwen3_5_4b(monkeypatch):
    pytest.importorskip("triton")
    from binac_kernels.layer import linear_triton, split_triton
    from binac_kernels.recurrent import convolution_triton, step_triton

    records, zeros = [], lambda *shape: torch.zeros(shape, dtype=torch.bfloat16)
    kernels = {"projection_kernel": split_triton, "conv_step_kernel": step_triton, "delta_step_kernel": step_triton}
    trained = {"convolution_kernel": convolution_triton, "products_kernel": linear_triton, "sums_kernel": linear_triton}
    for name, module in (kernels | trained).items():
        monkeypatch.setattr(module, name, Recorder(getattr(module, name), records, ARCHS))
    splits, slots, gates = (8192, 4096, 32, 32), torch.zeros(2, dtype=torch.int32), (torch.zeros(32),) * 2
    projected = LoraLinear(zeros(sum(splits), 16), splits=splits, slots=4)(zeros(2, 16), slots)
    qkv, _, b, a = split_projection(projected, splits, backend="triton")
    qkv = convolve_step(qkv, zeros(8192, 4), None, zeros(1, 3, 8192), slots, silu=True, backend="triton")
    heads = qkv.unflatten(1, (-1, 128)).split([16, 16, 32], 1)
    delta_step(*heads, a, b, torch.zeros(1, 32, 128, 128), slots, gates=gates, backend="triton")
    layout = recurrent_layout(pack_forest([[1, 2]]), width=4, device="cpu")
    convolve(qkv.requires_grad_(), zeros(8192, 4), None, layout, silu=True, backend="triton").sum().backward()
    grad, low = zeros(2, sum(splits)), zeros(2, 4 * 16)
    linear_triton.low_rank_backward(grad, low, projected.b[0], splits, 1.0, low, torch.zeros(sum(splits), 16), "triton")
    reports = compile_ahead([launch for launch, _ in records])
    assert len(reports) == (len(kernels) + 5) * len(ARCHS)
    assert [report for report in reports if report.spills or not report.fits] == []
