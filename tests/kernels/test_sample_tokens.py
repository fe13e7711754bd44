from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from binac_fast.engine.graphs import captured
from binac_kernels.head import head_logits, reference, sample_tokens, token_logprobs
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


def kept_by_transformers(logits, temperature, softcap, top_k, top_p):
    """The log-probs of the whole distribution and of the narrowed one, for one row in fp64."""
    whole = scores = reference.log_softmax(logits.double().cpu()[None], temperature, softcap)
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        with patch.object(torch, "sort", partial(torch.sort, stable=True)):  # or it is free to keep any of the ties
            scores = TopPLogitsWarper(top_p)(None, scores)
    return whole[0], scores[0].log_softmax(0)


def check_limits(rows, softcap, device, backend):
    """Each row is (logits, temperature, top-k, top-p), and is drawn from in the middle of chosen tokens' intervals.

    They are the middle one of the kept tokens, and the least likely one. One token more or less would move them.
    """
    draws = []
    for logits, temperature, top_k, top_p in rows:
        whole, narrowed = kept_by_transformers(logits, temperature, softcap, top_k, float(torch.tensor(top_p)))
        chances = narrowed.exp()
        kept, middles = (chances > 2e-6).nonzero()[:, 0], chances.cumsum(0) - chances / 2
        for token in {kept[len(kept) // 2].item(), kept[chances[kept].argmin()].item()}:
            draws.append((logits, temperature, top_k, top_p, middles[token].item(), token, whole[token].item()))
    logits, *columns = zip(*draws, strict=True)
    temperatures, top_k, top_p, uniform, tokens, logp = (torch.tensor(column, device=device) for column in columns)
    logits = torch.stack(logits).to(device)
    drawn = sample_tokens(logits, uniform, temperatures, softcap, top_k=top_k, top_p=top_p, backend=backend)
    assert drawn[0].tolist() == tokens.tolist()
    torch.testing.assert_close(drawn[1], logp, atol=2e-5, rtol=1e-5)


def next_to_each_other(vocab):
    """Neighbouring floats, which differ only in the last digit of the radix select."""
    return (torch.randperm(vocab, dtype=torch.int32) + torch.tensor(3.0).view(torch.int32)).view(torch.float32)


DISTRIBUTIONS = {
    "peaked": lambda vocab: 5 * torch.randn(vocab),
    "nearly flat": lambda vocab: 0.01 * torch.randn(vocab),
    "flat": lambda vocab: torch.zeros(vocab).where(torch.rand(vocab) < 0.5, -0.0),
    "tied and negative": lambda vocab: (2 * torch.randn(vocab)).round() - 12,
    "neighbours": next_to_each_other,
    "mostly absent": lambda vocab: torch.randn(vocab).where(torch.arange(vocab) % 700 == 3, -torch.inf),
}


@everywhere
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_top_k_and_top_p_keep_what_transformers_keeps(device, backend, distribution):
    logits, softcap = DISTRIBUTIONS[distribution](4201), 30.0 if distribution in ("peaked", "neighbours") else None
    limits = [(1.0, 2, 0.0), (0.7, 300, 1.0), (1.3, 0, 0.93), (0.7, 41, 0.61), (1.0, 9999, 0.31)]
    check_limits([(logits, *row) for row in limits], softcap, device, backend)


@everywhere
def test_the_limits_hold_over_many_blocks(device, backend):
    logits = (3 * torch.randn(19_000)).bfloat16().float()
    check_limits([(logits, 1.0, 5, 0.95), (logits, 0.8, 0, 0.9)], None, device, backend)


@settings(max_examples=60)
@given(st.integers(4, 3000), st.sampled_from(list(DISTRIBUTIONS)), st.integers(0, 400), st.integers(0, 2**16))
def test_any_limits_keep_what_transformers_keeps(vocab, distribution, top_k, seed):
    torch.manual_seed(seed)
    logits, temperature, top_p = DISTRIBUTIONS[distribution](vocab), 0.3 + torch.rand(()).item(), torch.rand(()).item()
    check_limits([(logits, temperature, top_k, top_p), (logits, temperature, 0, top_p)], None, "cpu", "auto")


@everywhere
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_rows_without_limits_draw_as_in_a_batch_without_any(device, backend):
    logits, uniform = torch.randn(4, 2500, device=device), torch.rand(4, device=device)
    logits[2, 5] = torch.nan
    temperatures, top_k, top_p = torch.tensor([[0.7, 0, 1, 1], [0, 9, 9, 1], [1, 0.5, 0.5, 1]], device=device)
    free = sample_tokens(logits, uniform, temperatures, backend=backend)
    tokens, logp = sample_tokens(logits, uniform, temperatures, top_k=top_k, top_p=top_p, backend=backend)
    assert torch.equal(tokens[:2], free[0][:2]) and torch.equal(logp[:2], free[1][:2])
    assert 0 <= tokens[2] < 2500 and logp[2].isnan()
    for limit in ({"top_k": top_k[3:].int()}, {"top_p": 0 * top_p[3:]}):
        assert sample_tokens(logits[3:], uniform[3:], 1.0, **limit, backend=backend)[0] == logits[3].argmax()


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"top_k": 5}, "top_k must be a tensor or None"),
        ({"top_k": torch.tensor([1, -1])}, "each top_k must be at least 0"),
        ({"top_p": torch.tensor([0.5])}, r"top_p must have shape \[2\]"),
        ({"top_p": torch.tensor([0.5, 90])}, r"each top_p must be in \[0, 1\]"),
    ],
)
def test_bad_limits_are_refused(limit, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sample_tokens(torch.zeros(2, 5), torch.zeros(2), 1.0, **limit)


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
