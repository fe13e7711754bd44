import math
import random

import pytest
import torch

from binac_kernels.head import head_logits, policy_loss, reference, sweep, token_logprobs
from tests.kernels.head_cases import (
    ON_GPU,
    assert_near,
    everywhere,
    head_inputs,
    peak_bytes,
    poisoned_buffers,  # noqa: F401
    wide,
    with_logits,
)


def compare(hidden, weight, targets, temperature=1.0, softcap=None, tolerance=1e-5, **options):
    """Both results and both gradients against fp64."""
    upstream = torch.randn(targets.shape, device=targets.device)
    logp, entropy = token_logprobs(hidden, weight, targets, temperature, softcap, **options)
    exact = wide(hidden, weight)
    exact_logp, exact_entropy = reference.token_logprobs(*exact, targets, temperature, softcap)
    assert logp.dtype == entropy.dtype == torch.float32
    assert not entropy.requires_grad
    assert (logp <= 0).all()
    torch.testing.assert_close(logp.double(), exact_logp, atol=5e-5, rtol=1e-5)
    torch.testing.assert_close(entropy.double(), exact_entropy, atol=5e-5, rtol=1e-5)
    grads = torch.autograd.grad(logp, (hidden, weight), upstream)
    for grad, expected in zip(grads, torch.autograd.grad(exact_logp, exact, upstream.double()), strict=True):
        assert_near(grad, expected, tolerance)


def test_reference_is_torchs_cross_entropy():
    hidden, weight, targets = head_inputs(9, 5, 31, dtype=torch.float64)
    logits = 4 * torch.tanh(hidden @ weight.T / 4) / 0.7
    logp, entropy = reference.token_logprobs(hidden, weight, targets, 0.7, 4.0)
    torch.testing.assert_close(logp, -torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
    torch.testing.assert_close(entropy, torch.distributions.Categorical(logits=logits).entropy())


@everywhere
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
@pytest.mark.parametrize(("temperature", "softcap"), [(1.0, None), (0.7, 5.0)])
@pytest.mark.parametrize(("shape", "workspace"), [((7, 63, 111), 20_000), ((3, 1031, 8209), 1 << 30)])
def test_matches_fp64(device, backend, dtype, tolerance, temperature, softcap, shape, workspace):
    hidden, weight, targets = head_inputs(*shape, device, dtype)
    targets[1] = -100
    compare(hidden, weight, targets, temperature, softcap, tolerance, workspace_bytes=workspace, backend=backend)


@pytest.mark.parametrize("seed", range(60))
def test_any_tiling_gives_the_same(seed):
    """Fixed cases: at the smallest shapes a gradient is one sum, which in a rare draw cancels below fp32's reach."""
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def within(low, high, draw=rng.randint):
        return rng.choice([low, high]) if rng.random() < 0.4 else draw(low, high)

    inputs = head_inputs(within(1, 20), within(1, 20), within(2, 70))
    temperature, softcap = within(0.3, 3.0, rng.uniform), rng.choice([None, within(5.0, 50.0, rng.uniform)])
    compare(*inputs, temperature, softcap, 5e-5, workspace_bytes=within(2_000, 30_000))


@everywhere
def test_softcap_comes_before_temperature(device, backend):
    capped, _ = token_logprobs(*with_logits([100.0, 0.0], 1, device), 0.5, 30.0, backend=backend)
    plain, _ = token_logprobs(*with_logits([0.0, 1.0], 1, device), 0.5, backend=backend)
    assert capped.item() == pytest.approx(-60 * math.tanh(100 / 30), abs=1e-4)  # -59.85
    assert plain.item() == pytest.approx(-math.log1p(math.exp(-2)), abs=1e-6)  # -0.1269


@everywhere
@pytest.mark.parametrize("lead", [3.0, 12.0, 40.0])
def test_a_probability_near_one_keeps_its_relative_accuracy(device, backend, lead):
    hidden, weight, targets = with_logits([0.0, lead, 0.0], 1, device)
    logp, entropy = token_logprobs(hidden, weight, targets, backend=backend)
    rest = 2 * math.exp(-lead)
    assert logp.item() == pytest.approx(-math.log1p(rest), rel=1e-5, abs=0)
    assert entropy.item() == pytest.approx(math.log1p(rest) + lead * rest / (1 + rest), rel=1e-5, abs=0)
    assert torch.autograd.grad(logp, hidden)[0].item() == pytest.approx(lead * rest / (1 + rest), rel=1e-5, abs=0)


@everywhere
def test_extreme_logits_and_a_vocabulary_of_one(device, backend):
    for logits, target, expected, slope in [([3e4, -3e4, 0.0], 1, -6e4, -6e4), ([-5e4], 0, 0, 0)]:
        hidden, weight, targets = with_logits(logits, target, device)
        logp, entropy = token_logprobs(hidden, weight, targets, workspace_bytes=300, backend=backend)
        assert (logp.item(), torch.autograd.grad(logp, hidden)[0].item()) == (expected, slope)
        assert entropy.item() == pytest.approx(0, abs=1e-20)


@everywhere
def test_any_strides_and_inputs_untouched(device, backend):
    hidden = torch.randn(18, 3, 2, device=device)[::2].permute(2, 1, 0).requires_grad_()
    weight = torch.randn(9, 80, device=device).T[::2].requires_grad_()
    targets = torch.randint(40, (3, 4), device=device, dtype=torch.int32)[:, ::2].T
    copies = [tensor.clone() for tensor in (hidden, weight, targets)]
    compare(hidden, weight, targets, backend=backend)
    compare(hidden[0], weight, targets.long()[0], backend=backend)
    compare(hidden[0, 0], weight, targets[0, 0], backend=backend)
    assert all(map(torch.equal, copies, (hidden, weight, targets)))


@everywhere
def test_upstream_gradients_in_any_form_and_twice(device, backend):
    hidden, weight, targets = head_inputs(3, 8, 20, device)
    exact = wide(hidden, weight)
    logp, _ = token_logprobs(hidden, weight, targets, backend=backend)
    exact_logp, _ = reference.token_logprobs(*exact, targets)
    for upstream in (torch.tensor([0.0, 2.0, -1.0], device=device), torch.ones((), device=device).expand(3)):
        grads = torch.autograd.grad(logp, (hidden, weight), upstream, retain_graph=True)
        expected = torch.autograd.grad(exact_logp, exact, upstream.double(), retain_graph=True)
        assert_near(grads[0], expected[0])
        assert_near(grads[1], expected[1])


@everywhere
def test_ignored_rows_may_hold_nan(device, backend):
    hidden, weight, targets = head_inputs(5, 8, 20, device)
    targets[1::2] = -100
    hidden.data[1::2] = torch.nan
    compare(hidden, weight, targets, backend=backend)
    logp, _ = token_logprobs(hidden, weight, targets, backend=backend)
    upstream = torch.where(targets == -100, torch.nan, 1.0)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(logp, (hidden, weight), upstream))


@everywhere
def test_nan_in_a_live_row_shows(device, backend):
    hidden, weight, targets = head_inputs(2, 8, 20, device)
    hidden.data[0, 0] = torch.nan
    logp, _ = token_logprobs(hidden, weight, targets, softcap=30.0, backend=backend)
    assert logp.isnan().tolist() == [True, False]
    assert torch.autograd.grad(logp.sum(), hidden)[0].isnan().all(1).tolist() == [True, False]


@everywhere
def test_no_rows(device, backend):
    hidden, weight, targets = head_inputs(0, 8, 20, device)
    logp, entropy = token_logprobs(hidden, weight, targets, backend=backend)
    logp.sum().backward()
    assert logp.shape == entropy.shape == (0,)
    assert not weight.grad.any()


@pytest.mark.parametrize(("device", "backend"), [("cpu", "auto"), *ON_GPU])
@pytest.mark.large
def test_bf16_at_gemmas_vocabulary(device, backend):
    hidden, weight, targets = head_inputs(5, 32, 256_000, device, torch.bfloat16, spread=8.0)
    targets[1] = (hidden[1] @ weight.T).argmax()
    compare(hidden, weight, targets, 1.0, 30.0, tolerance=1e-2, backend=backend)


def test_a_weight_that_spans_more_than_int32(triton_device):
    """Its pages are never touched, but for the three rows'."""
    stride = 2**30 + 8
    torch.use_deterministic_algorithms(False)
    weight = torch.empty(2 * stride + 8, dtype=torch.float16, device=triton_device).as_strided((3, 8), (stride, 1))
    weight.copy_(torch.randn(3, 8))
    hidden, _, targets = head_inputs(2, 8, 3, triton_device, torch.float16)
    (grad,) = torch.autograd.grad(token_logprobs(hidden, weight, targets, backend="triton")[0].sum(), hidden)
    exact = wide(hidden, weight)
    assert_near(grad, torch.autograd.grad(reference.token_logprobs(*exact, targets)[0].sum(), exact[0])[0], 2e-3)


@pytest.mark.gpu
@pytest.mark.large
def test_more_logits_than_int32_counts():
    hidden, weight, targets = head_inputs(8400, 64, 256_000, "cuda", torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    logp, _ = token_logprobs(hidden, weight.detach(), targets)
    logp.sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 1 << 30
    exact = wide(hidden[-16:], weight)
    expected, _ = reference.token_logprobs(*exact, targets[-16:])
    assert_near(logp[-16:], expected)
    assert_near(hidden.grad[-16:], torch.autograd.grad(expected.sum(), exact[0])[0], 1e-2)


def logp_sum(hidden, weight, targets, **options):
    return token_logprobs(hidden, weight, targets, **options)[0].sum()


def loss(hidden, weight, targets, **options):
    return policy_loss(hidden, weight, targets, None, torch.ones_like(targets).float(), **options).loss


@pytest.fixture
def multiplications(monkeypatch):
    counts = []
    gemm = sweep.gemm

    def counting(a, b, *rest, **options):
        counts.append(a.numel() * b.shape[1])
        return gemm(a, b, *rest, **options)

    monkeypatch.setattr(sweep, "gemm", counting)
    return counts


@everywhere
@pytest.mark.parametrize("op", [logp_sum, loss])
def test_gemm_counts(device, backend, op, multiplications):
    hidden, weight, targets = head_inputs(4, 8, 50, device)

    def gemms(hidden, weight):
        multiplications.clear()
        result = op(hidden, weight, targets, workspace_bytes=5_000, backend=backend)
        if result.requires_grad:
            result.backward()
        return sum(multiplications) / (4 * 8 * 50)

    with torch.no_grad():
        assert gemms(hidden, weight) == 1
    assert gemms(hidden, weight.detach()) == 2
    assert gemms(hidden.detach(), weight) == 3
    assert gemms(hidden, weight) == 4


def test_the_cpu_skips_ignored_rows(multiplications):
    hidden, weight, targets = head_inputs(10, 8, 50)
    targets[3:] = -100
    logp_sum(hidden, weight.detach(), targets).backward()
    assert sum(multiplications) == 2 * 3 * 8 * 50


@pytest.mark.parametrize("op", [logp_sum, loss])
@pytest.mark.parametrize("tokens", [300, 3000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_is_the_workspace_and_the_gradients(op, tokens, dtype):
    size, vocab, workspace = 16, 8000, 2 << 20
    hidden, weight, targets = head_inputs(tokens, size, vocab, dtype=dtype)
    peak = peak_bytes(lambda: op(hidden, weight, targets, softcap=30.0, workspace_bytes=workspace).backward())
    assert peak < workspace + weight.nbytes + tokens * (12 * size + 128) < 2 * tokens * vocab


@everywhere
@pytest.mark.parametrize("grad", [False, True])
def test_opcheck(device, backend, grad):
    hidden, weight, targets = head_inputs(3, 8, 20, device)
    arguments = (hidden.requires_grad_(grad), weight.requires_grad_(grad), targets, 0.7, 5.0, 1 << 20, backend, grad)
    torch.library.opcheck(torch.ops.binac.token_logprobs, arguments)
    _, scores, _ = torch.ops.binac.token_logprobs(*arguments)
    backward = (hidden.detach(), weight.detach(), targets, scores, torch.randn(3, device=device), *arguments[3:7])
    torch.library.opcheck(torch.ops.binac.head_weight_gradient, backward)


@pytest.mark.parametrize("op", [logp_sum, loss])
def test_compiles_whole_at_any_size(op, triton_device):
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, temperature in [(5, 0.7), (9, 1.3)]:
        hidden, weight, targets = head_inputs(tokens, 8, 20, triton_device)
        results = [
            function(hidden, weight, targets, temperature=temperature, softcap=9.0) for function in (compiled, op)
        ]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result, (hidden, weight)) for result in results))


@everywhere
def test_autocast_takes_mixed_dtypes_and_rounds_no_logit(device, backend):
    hidden, weight, targets = head_inputs(5, 8, 20, device, torch.float16)
    with torch.autocast(device, torch.float16):
        compare(hidden, weight.detach().float().requires_grad_(), targets, tolerance=2e-3, backend=backend)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_head_logits_are_never_rounded(device, dtype):
    hidden, weight, _ = head_inputs(3, 33, 4111, device, dtype)
    logits = head_logits(hidden, weight)
    assert logits.dtype == torch.float32
    assert_near(logits, reference.head_logits(*wide(hidden, weight)))
    torch.library.opcheck(torch.ops.binac.head_logits, (hidden.detach(), weight.detach()))
