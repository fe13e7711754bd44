"""`LoraLinear` and the ops that read its output, against unfused fp64, at sizes that fill no tile."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from binac_kernels import LoraLinear, add_norm, gated_activation, qkv_rotary, split_projection
from binac_kernels.layer import reference
from tests.kernels.head_cases import ON_GPU, ON_TRITON, assert_near, poisoned_buffers, wide  # noqa: F401

both = pytest.mark.parametrize(("device", "backend"), [("cpu", "torch"), ON_TRITON])
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Case:
    """An op after a projection of these parts. `fused` and `exact` take the projection and return a tuple."""

    def __init__(self, name, size, tokens, device, dtype):
        def random(*shape):
            return torch.randn(shape).to(device, dtype)

        self.extra = []
        if name.startswith("norm"):
            self.splits, self.extra = (size,), [random(size, tokens).T.requires_grad_()]
            weight, post = random(size), random(size) if name == "norm twice" else None
            self.fused = lambda y, x, **how: add_norm(x, y, weight, update_weight=post, eps=0.01, offset=1, **how)
            self.exact = lambda y, x: reference.add_norm(x, y, weight, post, 0.01, 1)
        elif name.startswith("qkv"):
            half, weights = size // 8 + 1, None
            self.splits, turns = (6 * half, 2 * half, 2 * half), 9 * torch.randn(tokens, half, device=device)
            if name == "qkv norm":
                weights = random(2 * half), random(2 * half)
            self.angles = angles = turns.cos(), turns.sin()
            self.fused = lambda y, **how: qkv_rotary(y, *angles, 3, 1, weights=weights, eps=0.01, offset=1, **how)
            self.exact = lambda y: reference.qkv_rotary(y, *angles, 3, 1, weights, 0.01, 1)
        elif name in ("split", "whole"):
            self.splits = 2 * size, size, 3, 2
            sizes = (size + 1, 2 * size + 4) if name == "split" else (3 * size + 5,)
            self.fused = lambda y, **how: split_projection(y, sizes, **how)
            self.exact = lambda y: y.split(sizes, 1)
        else:
            self.splits = size, size
            self.fused = lambda y, **how: (gated_activation(y, name, **how),)
            self.exact = lambda y: (reference.gated_activation(y, name),)


NAMES = ["norm", "norm twice", "qkv", "qkv norm", "silu", "gelu_tanh", "split", "whole"]


def make_linear(splits, inputs, rank, slots, device, dtype):
    weight, bias = (torch.randn(sum(splits), inputs) / inputs**0.5).to(device, dtype), torch.randn(sum(splits))
    linear, factors = LoraLinear(weight, bias.to(device), splits=splits, rank=rank, slots=slots), []
    for slot in range(slots):
        shapes = (len(splits) * rank, inputs), (sum(splits), rank)
        factors.append([(torch.randn(s) / s[1] ** 0.5).to(device, dtype).float().requires_grad_() for s in shapes])
        linear.load(slot, *factors[-1], scale=0.5)
    return linear, factors


def unfused(linear, x, a=None, b=None):
    y = F.linear(x, linear.weight.double(), linear.bias.double())
    if a is None:
        return y
    parts = zip(a.split(linear.rank), b.split(linear.splits), strict=True)
    return y + 0.5 * torch.cat([x @ a_part.T @ b_part.T for a_part, b_part in parts], 1)


def compare(name, size, tokens, rank, device, backend, dtype, joined=False):
    case = Case(name, size, tokens, device, dtype)
    linear, factors = make_linear((sum(case.splits),) if joined else case.splits, 23, rank, 2, device, dtype)
    inputs = [torch.randn(tokens, 46).to(device, dtype)[:, ::2].requires_grad_(), *factors[1], *case.extra]
    doubles = wide(*inputs)
    ours = case.fused(linear(inputs[0], 1, backend=backend), *case.extra, backend=backend)
    theirs = case.exact(unfused(linear, *doubles[:3]), *doubles[3:])
    upstream = [torch.randn(out.shape[::-1]).to(out).permute(*range(out.ndim)[::-1]) for out in ours]
    kept = [grad.clone() for grad in upstream]
    gradients = torch.autograd.grad(ours, inputs, upstream), torch.autograd.grad(theirs, doubles, upstream)
    for actual, expected in zip((*ours, *gradients[0]), (*theirs, *gradients[1]), strict=True):
        assert_near(actual, expected, TOLERANCE[dtype])
    assert all(map(torch.equal, upstream, kept))
    assert all(out.dtype == dtype for out in ours)


@both
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("size", "tokens", "rank", "dtype"), [(111, 63, 5, torch.float32), (300, 70, 24, torch.float16)]
)
def test_results_and_every_gradient(device, backend, name, size, tokens, rank, dtype):
    compare(name, size, tokens, rank, device, backend, dtype)


@pytest.mark.parametrize(("device", "backend"), ON_GPU)
@pytest.mark.parametrize("name", NAMES)
def test_bf16(device, backend, name):
    compare(name, 640, 131, 16, device, backend, torch.bfloat16)


@both
@settings(max_examples=15)
@given(
    name=st.sampled_from(NAMES),
    size=st.integers(2, 70),
    tokens=st.integers(1, 35),
    rank=st.sampled_from([1, 3, 16, 33]),
    joined=st.booleans(),
)
def test_any_size(device, backend, name, size, tokens, rank, joined):
    compare(name, size, tokens, rank, device, backend, torch.float32, joined)


@both
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("slots", "rank", "dtype", "tolerance"), [(3, 5, torch.float32, 1e-5), (7, 24, torch.float16, 4e-3)]
)
def test_each_row_of_a_mixed_batch_has_its_own_adapter(device, backend, name, slots, rank, dtype, tolerance):
    """The seven slots take two products, and one slot lies across both. The highest choice is no slot."""
    case = Case(name, 45, 19, device, dtype)
    linear, factors = make_linear(case.splits, 23, rank, slots, device, dtype)
    x, choice = torch.randn(19, 23).to(device, dtype), (torch.randperm(19) % (slots + 2) - 1).int().to(device)
    with torch.no_grad():
        ours = case.fused(linear(x, choice), *case.extra, backend=backend)
        rows = [unfused(linear, x.double(), *wide(*pair)) for pair in [*factors, ()]]
        y = torch.stack([rows[slot][row] for row, slot in enumerate(choice.tolist())])
        for actual, expected in zip(ours, case.exact(y, *wide(*case.extra)), strict=True):
            assert_near(actual, expected, tolerance)


@both
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("tokens", [0, 7])
def test_a_plain_tensor_of_any_strides_stands_for_a_projection(device, backend, name, tokens):
    case = Case(name, 20, tokens, device, torch.float32)
    inputs = [torch.randn(sum(case.splits), tokens, device=device).T.requires_grad_(), *case.extra]
    doubles = wide(*inputs)
    ours, theirs = case.fused(*inputs, backend=backend)[-1], case.exact(*doubles)[-1]
    gradients = torch.autograd.grad(ours.sum(), inputs), torch.autograd.grad(theirs.sum(), doubles)
    for actual, expected in zip((ours, *gradients[0]), (theirs, *gradients[1]), strict=True):
        torch.testing.assert_close(actual.double(), expected, atol=1e-5, rtol=1e-5)


@both
def test_a_norm_alone(device, backend):
    x, weight = torch.randn(9, 37, device=device, requires_grad=True), torch.randn(37, device=device)
    (exact,) = wide(x)
    total, normed = add_norm(x, None, weight, backend=backend)
    expected = F.rms_norm(exact, (37,), weight.double(), 1e-6)
    assert total is x
    assert_near(normed, expected)
    assert_near(*torch.autograd.grad((normed * total).sum(), x), *torch.autograd.grad((expected * exact).sum(), exact))


@both
def test_keys_and_values_reach_their_slots_and_no_others(device, backend):
    case = Case("qkv norm", 40, 17, device, torch.float32)
    pools = [torch.full((30, 1, 12), torch.nan, device=device) for _ in "kv"]
    slots = torch.randperm(30)[:17].to(device)
    _, *rows = case.fused(torch.randn(17, 60, device=device), store=(*pools, slots), backend=backend)
    for pool, written in zip(pools, rows, strict=True):
        assert torch.equal(pool[slots], written)
        assert pool.isnan().sum() == 13 * 12


@both
def test_gradients_add_to_given_buffers_and_repeat_bit_for_bit(device, backend):
    linear, ((a, b),) = make_linear((70, 70), 23, 4, 1, device, torch.float32)
    x = torch.randn(150, 23, device=device, requires_grad=True)

    def loss():
        return gated_activation(linear(x, 0, backend=backend), "silu", backend=backend).square().sum()

    expected, again = (torch.autograd.grad(loss(), (a, b)) for _ in range(2))
    assert all(map(torch.equal, expected, again))
    grads = torch.ones_like(a), torch.ones_like(b)
    linear.load(0, a.detach(), b.detach(), 0.5, grads=grads)
    loss().backward()
    for actual, wanted in zip(grads, expected, strict=True):
        assert_near(actual, 1 + wanted)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimiser_step_reaches_the_next_call(options):
    linear, ((a, b),) = make_linear((9,), 5, 2, 1, "cpu", torch.float32)
    x, optimiser = torch.randn(3, 5), torch.optim.AdamW([a, b], 0.1, **options)
    for adapter in (0, torch.zeros(3, dtype=torch.int32)):
        (linear(x, 0).tensor() * linear(x, 0).tensor()).sum().backward()
        optimiser.step()
        assert_near(linear(x, adapter).tensor(), unfused(linear, *wide(x, a, b)))


def test_a_slot_that_changes_between_the_passes_is_refused():
    linear, ((a, b),) = make_linear((9,), 5, 2, 1, "cpu", torch.float32)
    loss = linear(torch.randn(3, 5), 0).tensor().sum()
    linear.load(0, a, b)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_references_are_those_of_transformers():
    from transformers.activations import ACT2FN
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm

    x, norm = torch.randn(5, 12), GemmaRMSNorm(12, eps=0.1)
    torch.nn.init.normal_(norm.weight)
    torch.testing.assert_close(reference.rms_norm(x, norm.weight, 0.1, 1.0), norm(x))
    for ours, theirs in {"silu": "silu", "gelu_tanh": "gelu_pytorch_tanh"}.items():
        torch.testing.assert_close(reference.gated_activation(x, ours), ACT2FN[theirs](x[:, :6]) * x[:, 6:])


@both
def test_a_whole_block_compiles_under_autocast(device, backend):
    (qkv, _), (gate_up, _), (down, factors) = (
        make_linear(splits, inputs, 4, 1, device, torch.float16)
        for splits, inputs in [((16, 8, 8), 16), ((12, 12), 16), ((16,), 12)]
    )
    weight, turns = torch.ones(16, device=device), torch.randn(5, 4, device=device)

    def block(stream):
        _, x = add_norm(stream, None, weight, backend=backend)
        q, k, v = qkv_rotary(qkv(x, 0, backend=backend), turns.cos(), turns.sin(), 2, 1, backend=backend)
        x = gated_activation(gate_up((q * k + v).flatten(1), 0, backend=backend), "silu", backend=backend)
        return add_norm(stream, down(x, 0, backend=backend), weight, backend=backend)[1]

    stream, results = torch.randn(5, 16, device=device, requires_grad=True), []
    for function in (block, torch.compile(block, fullgraph=True, backend="aot_eager")):
        with torch.autocast(device, torch.float16):
            out = function(stream)
        results.append((out, *torch.autograd.grad(out[:, 0].sum(), (stream, *factors[0]))))
    for eager, compiled in zip(*results, strict=True):
        assert_near(compiled, eager, 1e-3)


X, TURNS = torch.zeros(3, 8), torch.zeros(3, 1)
LINEAR = LoraLinear(torch.zeros(8, 8), splits=(6, 2), rank=2)
POOL, SLOTS = torch.zeros(5, 1, 2), torch.arange(3)
REFUSALS = {
    r"gate_up must have parts of sizes \[4, 4\], not \[6, 2\]": lambda: gated_activation(LINEAR(X), "silu"),
    "k_cache and v_cache must be": lambda: qkv_rotary(X, TURNS, TURNS, 2, 1, store=(POOL, POOL.half(), SLOTS)),
    "slots must be int32 or int64": lambda: qkv_rotary(X, TURNS, TURNS, 2, 1, store=(POOL, POOL, SLOTS[:2])),
    "no gradient when store": lambda: qkv_rotary(torch.nn.Parameter(X), TURNS, TURNS, 2, 1, store=(POOL, POOL, SLOTS)),
    "splits must be": lambda: LoraLinear(X, splits=(1, 1)),
    r"a must be \[4, 8\]": lambda: LINEAR.load(0, X, X),
    "holds no adapter": lambda: LINEAR(X, 0),
    r"slot must be in \[0, 1\)": lambda: LINEAR(X, 1),
    "x must be torch.float32": lambda: LINEAR(X.half()),
    "adapter must be int32": lambda: LINEAR(X, SLOTS),
    "mixes adapters has no gradient": lambda: LINEAR(torch.nn.Parameter(X), SLOTS.int()),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_mistake_is_named(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
