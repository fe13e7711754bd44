"""Each op against fp64 torch, on every instruction set that this CPU has."""

import ctypes
import math
import mmap
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from binac_kernels import cpu

NAN, INF = math.nan, math.inf
ACTIVATIONS = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


@pytest.fixture(autouse=True, params=cpu.instruction_sets())
def instruction_set(request):
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    cpu.use_instruction_set(request.param)
    yield
    cpu.use_instruction_set(cpu.instruction_sets()[0])
    torch.set_num_threads(threads)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def dtype(request):
    return request.param


def randn(*shape, dtype):
    return torch.randn(*shape).to(dtype)


def assert_close(actual, expected, tolerance=2e-6, dtype=torch.float32):
    """Relative to the largest expected value. A bf16 result may also be rounded, once."""
    assert actual.dtype == dtype and not actual.requires_grad
    scale = expected.abs().max().item() if expected.numel() else 0
    rounding = 2**-8 if dtype == torch.bfloat16 else 0
    torch.testing.assert_close(actual.double(), expected, rtol=rounding, atol=tolerance * scale)


def padded(values):
    """The same values as a view whose rows are surrounded by NaN."""
    whole = values.new_full([size + 3 for size in values.shape], NAN)
    return whole[tuple(slice(1, size + 1) for size in values.shape)].copy_(values)


def spaced(values):
    return torch.stack([values, torch.full_like(values, NAN)], -1)[..., 0]


def fenced(values):
    """The same values, ending where a page begins that cannot be read or written."""
    size = (values.nbytes // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return memory[size - values.nbytes : size].view(values.dtype).view(values.shape).copy_(values)


def by_columns(layout):
    return lambda values: layout(values.transpose(0, -1)).transpose(0, -1)


LAYOUTS = [fenced, padded, by_columns(fenced), by_columns(padded), spaced]


def random_sizes(count):
    rng = random.Random(0)
    edges = [(m, 33, 17) for m in range(1, 14)] + [
        (1, 1, 1),
        (0, 5, 3),
        (541, 35, 401),
        (7, 577, 1153),
        (197, 70, 1601),
    ]
    return edges + [(rng.randint(1, 70), rng.randint(1, 130), rng.randint(1, 800)) for _ in range(count)]


def test_only_one_instruction_set_has_bfloat16(request):
    assert cpu.has_bfloat16() == (request.node.callspec.params["instruction_set"] == "avx512_bf16")


@pytest.mark.parametrize("stored", ["fp32", "bf16", "bf16 in fp32"])
def test_linear(stored, dtype):
    rng = random.Random(1)
    for m, n, k in random_sizes(30):
        x, weight, bias = randn(m, k, dtype=dtype), torch.randn(n, k), torch.randn(n)
        weight = {"fp32": weight, "bf16": weight.bfloat16(), "bf16 in fp32": weight.bfloat16().float()}[stored]
        packed = cpu.pack_weight(rng.choice([fenced, by_columns(fenced), spaced])(weight))
        assert packed.shape == (n, k)
        assert packed.dtype == (torch.float32 if stored == "fp32" else torch.bfloat16)
        expected = x.double() @ weight.double().T
        assert_close(cpu.linear(rng.choice(LAYOUTS)(x), packed), expected, dtype=dtype)
        assert_close(cpu.linear(x, packed, rng.choice(LAYOUTS)(bias)), expected + bias, dtype=dtype)
        assert_close(cpu.linear(x, packed, dtype=torch.float32), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_inexact_value_keeps_a_weight_in_fp32(layout):
    weight = torch.ones(37, 41)
    weight[-1, -1] += 2**-23
    assert torch.equal(cpu.linear(torch.eye(41), cpu.pack_weight(layout(weight))), weight.T)


def test_bf16_results_round_to_nearest_and_keep_nan():
    values = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -INF, 3.4e38, NAN])
    values = torch.cat([values, torch.tensor([2**31 - 1], dtype=torch.int32).view(torch.float32)]).repeat(7)
    actual = cpu.linear(torch.zeros(1, 1), cpu.pack_weight(torch.zeros(49, 1)), values, dtype=torch.bfloat16)
    torch.testing.assert_close(actual[0], values.bfloat16(), rtol=0, atol=0, equal_nan=True)


def lora_term(x, a, b, splits, scale):
    """In fp64, from the factors as they are packed for x's dtype. Also the low-rank product."""
    low, ups = x.double() @ a.to(x.dtype).double().T, (b * scale).to(x.dtype).double().split(splits)
    return torch.cat([part @ up.T for part, up in zip(low.chunk(len(splits), 1), ups, strict=True)], 1), low


def sparse_integers(*shape):
    return torch.randint(-2, 3, shape).float() * (torch.rand(shape) < 0.2)


@pytest.mark.parametrize("splits", [(64,), (96, 32, 32), (37, 5, 1, 70), (3, 45)])
@pytest.mark.parametrize(("rows", "rank", "depth"), [(1, 1, 397), (16, 16, 801), (203, 7, 397), (5, 801, 397)])
@pytest.mark.parametrize("threads", [1, 3])
def test_lora(splits, rows, rank, depth, threads, dtype):
    """In bf16 the low-rank product may be rounded, so there it is made of small integers."""
    torch.set_num_threads(threads)
    draw = torch.randn if dtype == torch.float32 else sparse_integers
    x, a = draw(rows, depth).to(dtype), draw(len(splits) * rank, depth).requires_grad_()
    weight, bias = torch.randn(sum(splits), depth).bfloat16(), torch.randn(sum(splits))
    b = torch.randn(sum(splits), rank, requires_grad=True)
    term, low = lora_term(x, a.detach(), b.detach(), splits, 0.3)
    arguments = x, cpu.pack_weight(weight), bias, cpu.pack_lora(a, b, splits, 0.3, dtype)
    assert_close(cpu.linear(*arguments), x.double() @ weight.double().T + term + bias, dtype=dtype)
    actual, actual_low = cpu.linear_and_low(*arguments)
    assert torch.equal(actual, cpu.linear(*arguments))
    assert_close(actual_low, low, dtype=dtype)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("run", [1, 29])
def test_each_row_gets_the_adapter_that_it_chooses(threads, run, dtype):
    torch.set_num_threads(threads)
    x, packed, bias = randn(203, 811, dtype=dtype), cpu.pack_weight(torch.randn(75, 811).bfloat16()), torch.randn(75)
    factors = [(torch.randn(2 * rank, 811), torch.randn(75, rank)) for rank in (3, 40, 16)]
    factors[2][1].fill_(NAN)  # which must stay in its own rows
    loras = [cpu.pack_lora(a, b, (33, 42), 0.5, dtype) for a, b in factors]
    choices = (torch.randperm(203 // run, dtype=torch.int32) % 4 - 1).repeat_interleave(run)
    actual = cpu.linear(x, packed, bias, loras, fenced(choices))
    for choice, lora in enumerate([None, *loras], -1):
        expected = cpu.linear(x[choices == choice], packed, bias, lora)
        torch.testing.assert_close(actual[choices == choice], expected, rtol=0, atol=0, equal_nan=choice == 2)


@pytest.mark.parametrize("a_layout", LAYOUTS)
@pytest.mark.parametrize("b_layout", LAYOUTS)
def test_matmul(a_layout, b_layout, dtype):
    for m, n, k in [*random_sizes(5), (3, 5, 0), (3, 0, 5)]:
        a, b = randn(m, k, dtype=dtype), randn(k, n, dtype=dtype)
        assert_close(cpu.matmul(a_layout(a), b_layout(b)), a.double() @ b.double())


def test_matmul_of_two_dtypes():
    a, b = torch.randn(13, 37), torch.randn(37, 35).bfloat16()
    assert_close(cpu.matmul(a, b), a.double() @ b.double())
    assert_close(cpu.matmul(b.T, a.T), b.double().T @ a.double().T)


@pytest.mark.parametrize("layout", LAYOUTS[:4])
def test_matmul_writes_only_its_output(layout, dtype):
    for m, n, k in [*random_sizes(5), (3, 5, 0), (9, 1, 4)]:
        a, b, out = randn(m, k, dtype=dtype), randn(k, n, dtype=dtype), layout(torch.full((m, n), NAN))
        assert cpu.matmul(a, b, out) is out
        cpu.matmul(a, b, out, accumulate=True)
        assert_close(out, 2 * a.double() @ b.double())
    whole = torch.zeros(9, 70)
    cpu.matmul(torch.ones(7, 1).expand(7, 3), torch.ones(1, 1).expand(3, 37), whole[1:8, 2:39])
    assert torch.equal(whole, F.pad(torch.full((7, 37), 3.0), (2, 31, 1, 1)))


def cache_with_shared_prefixes(rows, kv_heads, size, window, dtype):
    """Slots that no row sees hold NaN, and table entries that none sees are out of range."""
    lengths = torch.randint(1, 91, (rows,), dtype=torch.int32)
    lengths[rows // 2 :: 7] = 0 if rows > 1 else 90
    table = torch.randperm(rows * 90, dtype=torch.int32).view(rows, 90)
    table[:, :37] = table[torch.arange(rows) // 4 * 4, :37]
    seen = (torch.arange(90) < lengths[:, None]) & (torch.arange(90) >= lengths[:, None] - (window or 90))
    k, v = torch.full((2, rows * 90, kv_heads, size), NAN)
    k[table[seen]], v[table[seen]] = torch.randn(2, int(seen.sum()), kv_heads, size)
    return k.to(dtype), v.to(dtype), table.masked_fill(~seen, -(2**31)), lengths, seen


@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "size"), [(1, 1, 1, 3), (19, 9, 3, 64), (5, 4, 4, 27), (35, 8, 1, 136)]
)
@pytest.mark.parametrize(("softcap", "window"), [(None, None), (1.5, None), (None, 1), (50.0, 21)])
def test_decode_attention(rows, heads, kv_heads, size, softcap, window, dtype):
    q = randn(rows, heads, size, dtype=dtype)
    k, v, table, lengths, seen = cache_with_shared_prefixes(rows, kv_heads, size, window, dtype)
    expected = torch.zeros(q.shape, dtype=torch.float64)
    for row in range(rows):
        keys, values = (x[table[row, seen[row]]].double().repeat_interleave(heads // kv_heads, 1) for x in (k, v))
        scores = torch.einsum("hd,phd->hp", q[row].double(), keys) * 0.2
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        expected[row] = torch.einsum("hp,phd->hd", scores.softmax(-1), values)
    for layout in (fenced, padded, spaced):
        inputs = *map(layout, (q, k, v)), fenced(table), fenced(lengths)
        assert_close(cpu.decode_attention(*inputs, scale=0.2, softcap=softcap, window=window), expected, dtype=dtype)


@pytest.mark.parametrize("vocabulary", [1, 7, 257, 49_153])
@pytest.mark.parametrize(("temperature", "softcap"), [(1.0, None), (0.6, 5.0), (1.7, 30.0)])
def test_sample_inverts_the_distribution(vocabulary, temperature, softcap):
    logits, uniform = 4 * torch.randn(40, vocabulary), torch.rand(40)
    capped = softcap * torch.tanh(logits.double() / softcap) if softcap else logits.double()
    expected = (capped / temperature).log_softmax(-1)
    tokens, logp = cpu.sample(fenced(logits), spaced(uniform), temperature, softcap)
    assert tokens.dtype == torch.int64
    chosen, upper = (x.gather(1, tokens[:, None])[:, 0] for x in (expected, expected.exp().cumsum(-1)))
    assert ((upper - chosen.exp() - 1e-6 <= uniform) & (uniform <= upper + 1e-6)).all()
    torch.testing.assert_close(logp.double(), chosen, rtol=0, atol=5e-6)


def test_each_row_is_sampled_at_its_own_temperature():
    logits, uniform, temperatures = 3 * torch.randn(9, 301), torch.rand(9), torch.tensor([0, 0.3, 1.7]).repeat(3)
    together = cpu.sample(logits, uniform, spaced(temperatures), 20.0)
    for row, temperature in enumerate(temperatures):
        for given in (temperature, temperature.item()):
            alone = cpu.sample(logits, uniform, given, 20.0)
            assert all(actual[row] == expected[row] for actual, expected in zip(together, alone, strict=True))


def test_greedy_takes_the_first_largest_logit():
    logits = torch.randn(4, 1001)
    logits[1, [5, 900]] = 9
    logits[2, [3, 1000]] = torch.tensor([500.0, 600.0])  # equal once capped
    tokens, logp = cpu.sample(logits, torch.rand(4), 0.0, 30.0)
    assert torch.equal(tokens, logits.argmax(-1))
    assert_close(logp, (30 * torch.tanh(logits.double() / 30)).log_softmax(-1).amax(-1))
    assert torch.equal(cpu.sample(logits, torch.zeros(4), 1e-40)[0], tokens)


@pytest.mark.parametrize("impossible", [-INF, -1e4])
def test_sample_never_draws_an_impossible_token(impossible):
    uniform = torch.tensor([0, 1e-30, 0.5 - 2**-25, 0.5, 1 - 2**-24, 1])
    logits = torch.full((6, 1500), impossible)
    logits[:, [300, 1100]] = 0
    tokens, logp = cpu.sample(logits, uniform, 1.0)
    assert tokens.tolist() == [300] * 3 + [1100] * 3
    assert logp.tolist() == pytest.approx([-math.log(2)] * 6)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_broken_row_gives_a_valid_token_and_nan(temperature):
    logits = torch.randn(6, 301)
    logits[0, 0] = logits[1, -1] = logits[2] = NAN
    logits[3], logits[4, 7] = -INF, INF
    tokens, logp = cpu.sample(logits, torch.rand(6), temperature)
    assert ((tokens >= 0) & (tokens < 301)).all()
    assert logp.isnan().tolist() == [True] * 5 + [False]
    assert cpu.sample(logits[:3], torch.rand(3), temperature, 30.0)[1].isnan().all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(0, 2, 4), (1, 1, 2), (67, 3, 64), (5, 2, 74)])
def test_rotary(layout, shape, dtype):
    x, angles = randn(shape, dtype=dtype), torch.randn(shape[0], shape[2] // 2)
    turned = torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * angles.double())[:, None]
    actual = cpu.rotary(*map(layout, (x, angles.cos(), angles.sin())))
    assert_close(actual, torch.cat([turned.real, turned.imag], -1), dtype=dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3,), (0, 8), (67, 577), (5, 3, 64)])
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm_and_its_gradient(layout, shape, offset, dtype):
    x, grad, weight = randn(shape, dtype=dtype) / 100, randn(shape, dtype=dtype), randn(shape[-1], dtype=dtype)
    exact = x.double().requires_grad_()
    expected = F.rms_norm(exact, shape[-1:], offset + weight.double(), 1e-5)
    expected.backward(grad.double())
    assert_close(cpu.rms_norm(layout(x), layout(weight), 1e-5, offset), expected, dtype=dtype)
    assert_close(cpu.rms_norm_backward(layout(grad), layout(x), layout(weight), 1e-5, offset), exact.grad, dtype=dtype)


@pytest.mark.parametrize("layout", [fenced, padded, spaced])
@pytest.mark.parametrize("shape", [(1, 3), (0, 8), (67, 577)])
def test_add_norm_and_its_gradient(layout, shape, dtype):
    stream, grad_total = torch.randn(2, *shape)
    (update, grad), weight = randn(2, *shape, dtype=dtype), randn(shape[1], dtype=dtype)
    exact = (stream.double() + update).requires_grad_()
    expected = F.rms_norm(exact, shape[1:], 1 + weight.double(), 1e-5)
    expected.backward(grad.double())
    total, normed = cpu.add_norm(*map(layout, (stream, update, weight)), 1e-5, 1.0)
    assert_close(total, exact)
    assert_close(normed, expected, dtype=dtype)
    grad_stream, grad_update = cpu.add_norm_backward(*map(layout, (grad_total, grad, total, weight)), 1e-5, 1.0)
    assert_close(grad_stream, exact.grad + grad_total)
    assert torch.equal(grad_update, grad_stream.to(dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(0, 4), (67, 2 * 111), (2, 3, 10)])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_gated_and_its_gradient(layout, shape, kind, dtype):
    gate_up, grad = 3 * randn(shape, dtype=dtype), randn(*shape[:-1], shape[-1] // 2, dtype=dtype)
    exact = gate_up.double().requires_grad_()
    gate, up = exact.chunk(2, -1)
    expected = ACTIVATIONS[kind](gate) * up
    expected.backward(grad.double())
    assert_close(cpu.gated(layout(gate_up), kind), expected, dtype=dtype)
    assert_close(cpu.gated_backward(layout(grad), layout(gate_up), kind), exact.grad, dtype=dtype)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_over_their_range(kind):
    sizes = torch.logspace(-20, 12, 2001)
    gate = torch.cat([-sizes, sizes, torch.tensor([0, NAN])])
    exact = gate.double().requires_grad_()
    expected = ACTIVATIONS[kind](exact)
    expected.sum().backward()
    gate_up = torch.cat([gate, torch.ones_like(gate)])
    slope = cpu.gated_backward(torch.ones_like(gate), gate_up, kind)[: len(gate)]
    torch.testing.assert_close(cpu.gated(gate_up, kind).double(), expected, rtol=1e-5, atol=1e-12, equal_nan=True)
    torch.testing.assert_close(slope.double(), exact.grad, rtol=0, atol=5e-7, equal_nan=True)


def row_wise_ops(dtype):
    """Functions from a choice of rows, out of 211, to their results."""
    x, weight, uniform = randn(211, 864, dtype=dtype), randn(333, 864, dtype=dtype), torch.rand(211)
    packed = cpu.pack_weight(weight.bfloat16())
    lora = cpu.pack_lora(torch.randn(16, 864), torch.randn(333, 8), (300, 33), 2.0, dtype)
    k, v, table, lengths, _ = cache_with_shared_prefixes(211, 3, 72, 50, dtype)
    heads, wide = x.view(211, 12, 72), x.float()
    return [
        lambda rows: cpu.linear(x[rows], packed, None, lora),
        lambda rows: cpu.matmul(x[rows], weight.T),
        lambda rows: cpu.decode_attention(heads[rows], k, v, table[rows], lengths[rows], scale=0.1, window=50),
        lambda rows: torch.stack(cpu.sample(wide[rows], uniform[rows], 0.7), 1),
        lambda rows: cpu.rotary(heads[rows], wide[rows, :36], wide[rows, 36:72]),
        lambda rows: cpu.rms_norm_backward(x[rows].cos(), x[rows], weight[0], 1e-6, 1.0),
        lambda rows: cpu.gated(x[rows], "silu"),
    ]


def test_a_row_depends_on_neither_its_batch_nor_the_threads(dtype):
    for op in row_wise_ops(dtype):
        torch.set_num_threads(1)
        whole = op(slice(None))
        for threads in (2, 6):
            torch.set_num_threads(threads)
            for rows in (slice(None), slice(0), slice(7, 8), slice(3, 19)):
                assert torch.equal(op(rows), whole[rows])


def test_python_threads_can_call_at_once():
    ops = row_wise_ops(torch.bfloat16)
    expected = [op(slice(None)) for op in ops]
    with ThreadPoolExecutor(4) as pool:
        actual = pool.map(lambda op: op(slice(None)), ops * 4)
    assert all(map(torch.equal, actual, expected * 4))
