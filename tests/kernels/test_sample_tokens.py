import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from binac_kernels.head import head_logits, reference, sample_tokens, token_logprobs
from tests.kernels.graphs import captured
from tests.kernels.head_cases import everywhere, head_inputs, poisoned_buffers  # noqa: F401

ALMOST_ONE = 1 - 2**-24


def check_draws(logits, uniform, temperature, softcap, backend="auto"):
    """Each token's interval of the fp64 CDF holds its uniform number, but for fp32 rounding."""
    tokens, logp = sample_tokens(logits, uniform, temperature, softcap, backend=backend)
    logps = reference.log_softmax(logits.double(), temperature, softcap)
    exact, upper = (table.gather(1, tokens[:, None])[:, 0] for table in (logps, logps.exp().cumsum(1)))
    assert exact.isfinite().all()
    assert ((upper - exact.exp() - 5e-6 <= uniform) & (uniform <= upper + 5e-6)).all()
    assert (logp <= 0).all()
    torch.testing.assert_close(logp.double(), exact, atol=2e-5, rtol=1e-5)
    return tokens


@everywhere
@pytest.mark.parametrize(("temperature", "softcap"), [(1.0, None), (0.6, 5.0)])
@pytest.mark.parametrize("vocab", [1, 111, 4096, 6211])
def test_inverts_the_cdf(device, backend, temperature, softcap, vocab):
    logits = (3 * torch.randn(vocab, 14, device=device)).T[::2]
    uniform = torch.rand(14, device=device)[::2]
    copy = logits.clone()
    tokens = check_draws(logits, uniform, temperature, softcap, backend)
    assert torch.equal(tokens, reference.sample_tokens(logits, uniform, temperature, softcap)[0])
    assert torch.equal(logits, copy)


@settings(max_examples=100)
@given(vocab=st.integers(1, 1500), temperature=st.floats(0.2, 4), masked=st.floats(0, 1))
def test_inverts_any_masked_cdf(vocab, temperature, masked):
    logits = (3 * torch.randn(8, vocab)).masked_fill(torch.rand(8, vocab) < masked, -torch.inf)
    logits[:, vocab // 2] = 0
    check_draws(logits, torch.cat([torch.tensor([0, ALMOST_ONE]), torch.rand(6)]), temperature, None)


@everywhere
@pytest.mark.parametrize(("absent", "softcap"), [(-torch.inf, None), (-torch.inf, 3.0), (-1e4, None)])
def test_never_draws_a_token_without_probability(device, backend, absent, softcap):
    logits = torch.full((4, 8300), absent, device=device)
    logits[:, [2050, 2999, 4100, 6000]] = torch.rand(4, 4, device=device)
    uniform = torch.tensor([0, ALMOST_ONE, 1, ALMOST_ONE], device=device)
    assert check_draws(logits, uniform, 0.7, softcap, backend).tolist() == [2050, 6000, 6000, 6000]


@everywhere
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_temperature_zero_takes_the_first_largest_logit(device, backend, softcap):
    logits = torch.randn(3, 5000, device=device)
    logits[0, [2100, 2101, 4500]] = 9
    logits[1, [7, 4999]] = torch.tensor([100.0, 200.0], device=device)  # equal under the softcap, in fp32
    tokens, logp = sample_tokens(logits, torch.rand(3, device=device), 0.0, softcap, backend=backend)
    assert tokens.tolist() == [2100, 4999, logits[2].argmax()]
    torch.testing.assert_close(logp, reference.sample_tokens(logits, logp, 0.0, softcap)[1])
    cold, _ = sample_tokens(logits[2:], torch.rand(1, device=device), 1e-8, softcap, backend=backend)
    assert cold == tokens[2]


@everywhere
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_each_row_has_its_own_temperature_and_some_are_greedy(device, backend, softcap):
    logits, uniform = 3 * torch.randn(6, 4500, device=device), torch.rand(6, device=device)
    temperatures = [0.0, 0.5, 1.0, 0.0, 2.0, 0.25]
    strided = torch.tensor(temperatures, device=device).repeat_interleave(2)[::2]
    tokens, logp = sample_tokens(logits, uniform, strided, softcap, backend=backend)
    for row, temperature in enumerate(temperatures):
        token, exact = reference.sample_tokens(logits[[row]].double(), uniform[[row]], temperature, softcap)
        assert tokens[row] == token
        torch.testing.assert_close(logp[[row]].double(), exact.double(), atol=2e-5, rtol=1e-5)


@everywhere
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_nan_gives_a_token_in_range_and_a_nan_logp(device, backend, temperature):
    logits = torch.randn(3, 2500, device=device)
    logits[0], logits[1, 2400] = torch.nan, torch.nan
    tokens, logp = sample_tokens(logits, torch.rand(3, device=device), temperature, backend=backend)
    assert ((tokens >= 0) & (tokens < 2500)).all()
    assert logp.isnan().tolist() == [True, True, False]


def test_rows_that_span_more_than_int32(triton_device):
    stride = 2**30 + 8
    torch.use_deterministic_algorithms(False)  # leaves the pages between the rows untouched
    logits = torch.empty(2 * stride + 8, device=triton_device).as_strided((3, 8), (stride, 1))
    check_draws(logits.copy_(torch.randn(3, 8)), torch.rand(3, device=triton_device), 1.0, None, "triton")


def decode(hidden, weight, uniform):
    return sample_tokens(head_logits(hidden, weight), uniform, 0.8, 30.0)


def test_the_trainer_scores_a_draw_as_the_sampler_did(triton_device):
    hidden, weight, _ = head_inputs(16, 32, 50_000, triton_device, torch.bfloat16)
    uniform = torch.rand(16, device=triton_device)
    tokens, logp = torch.compile(decode, fullgraph=True, backend="aot_eager")(hidden, weight, uniform)
    torch.testing.assert_close(logp, token_logprobs(hidden, weight, tokens, 0.8, 30.0)[0], atol=2e-5, rtol=0)


def test_runs_on_the_meta_device():
    hidden, weight, _ = head_inputs(4, 8, 20, "meta", torch.bfloat16)
    tokens, logp = decode(hidden, weight, torch.rand(4, device="meta"))
    assert (tokens.shape, tokens.dtype, logp.shape, logp.dtype) == ((4,), torch.int64, (4,), torch.float32)


@pytest.mark.gpu
@pytest.mark.large
def test_a_cuda_graph_replays_with_fresh_numbers():
    hidden, weight, _ = head_inputs(64, 256, 256_000, "cuda", torch.bfloat16)
    uniform = torch.rand(64, device="cuda")
    graph, (tokens, _) = captured(lambda: decode(hidden, weight, uniform))
    for _ in range(2):
        uniform.uniform_()
        graph.replay()
        assert torch.equal(tokens, check_draws(head_logits(hidden, weight), uniform, 0.8, 30.0))


@everywhere
def test_opcheck(device, backend):
    arguments = (torch.randn(3, 20, device=device), torch.rand(3, device=device), 0.7, 5.0, backend)
    torch.library.opcheck(torch.ops.binac.sample_tokens, arguments)
