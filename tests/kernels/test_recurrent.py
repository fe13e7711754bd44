"""The convolution and the delta rule on a forest, against fp64 torch on each sequence alone."""

import sys

import numpy as np
import pytest
import torch

from binac_kernels import pack_forest
from binac_kernels.recurrent import RecurrentShape, convolve, delta_fla, delta_rule, fla_obstacle, recurrent_layout
from binac_kernels.recurrent.layout import CHUNK
from binac_kernels.recurrent.reference import conv_reference, delta_reference

SHAPE = RecurrentShape(channels=6, width=4, key_heads=2, value_heads=4, key_size=8, value_size=5)
SLOTS = 12
RICH = 14  # the seed of a case with three stages and two sources


class Case:
    """Sequences that fork from each other after stems of all lengths. Some go on from a slot, and some are stored."""

    def __init__(self, seed, stores, shape=SHAPE, dtype=torch.float32, device="cpu", sequences=8):
        rng, self.shape, self.dtype, self.device = np.random.default_rng(seed), shape, dtype, device
        self.generator = torch.Generator().manual_seed(seed)
        rows, self.sources = [], []
        for number in range(sequences):
            if number % 4:
                source, stem = self.sources[parent := rng.integers(max(number - 2, 0), number)], rows[parent]
                stem = stem[: max(2, rng.choice([len(stem), len(stem) - 1, rng.integers(len(stem))]))]
            else:
                source = int(rng.integers(3))
                stem = [1000 + source, 0] if source else [0, 0]  # a first token from 1000 up is context
            rows.append(stem + rng.integers(2, size=rng.choice([0, 1, 9, CHUNK - 2, CHUNK + 7, CHUNK + 7])).tolist())
            self.sources.append(source)
        # The first target is also a source.
        self.targets = [slot * (stores and rng.random() < 0.7) for slot in rng.permutation(range(2, 2 + sequences))]
        forest = pack_forest(rows)
        live = forest.tokens < 1000
        self.paths = [(live.cumsum(0) - 1)[path[live[path]]] for path in map(forest.path, range(sequences))]
        self.rows, slots = int(live.sum()), map(torch.tensor, (self.sources, self.targets))
        self.layout = recurrent_layout(forest, live, *slots, width=shape.width, device=device)
        self.tails, self.states = shape.pools(SLOTS, dtype, torch.device(device))
        for pool in self.tails, self.states:
            pool[1:] = self.random(*pool[1:].shape)

    def random(self, *sizes):
        return torch.randn(sizes, generator=self.generator).to(self.device, self.dtype)

    def delta_inputs(self):
        _, _, key_heads, heads, key_size, value_size = self.shape
        q, k = self.random(self.rows, 2, key_heads, key_size).unbind(1)
        g = -(2 * self.random(self.rows, heads).float() - 4).exp()  # most tokens forget little, and a few all
        return q, k, self.random(self.rows, heads, value_size), g, self.random(self.rows, heads).sigmoid()

    def errors(self, op, reference, inputs, pool):
        """The relative errors of the outputs, and then of the pool, or of each gradient if nothing is stored."""
        stores, before = any(self.targets), pool.cpu().double()
        ours = [x.detach().requires_grad_(not stores) for x in inputs]
        theirs = [x.detach().cpu().double().requires_grad_(not stores) for x in inputs]
        out, after = op(*ours), before.clone()
        expected = torch.zeros(out.shape, dtype=torch.float64)
        for path, source, target in zip(self.paths, self.sources, self.targets, strict=True):
            rows, state = reference(*(x[path] for x in theirs), before[source])
            expected = expected.index_copy(0, path, rows)
            if target:
                after[target] = state
        pairs = [(out, expected), (pool, after)]
        if not stores:
            slope = self.random(*out.shape)
            wanted = torch.autograd.grad(expected, theirs, slope.cpu().double())
            pairs += zip(torch.autograd.grad(out, ours, slope), wanted, strict=True)
        assert out.dtype == self.dtype and not pool[0].any()
        return [float((a.detach().cpu() - b.detach()).norm() / b.detach().norm()) for a, b in pairs]

    def delta_errors(self, backend="auto"):
        def op(*inputs):
            return delta_rule(*inputs, self.layout, self.states, backend=backend)

        return self.errors(op, delta_reference, self.delta_inputs(), self.states)

    def conv_errors(self, biased, silu):
        channels, width = self.shape[:2]
        weight, bias = self.random(channels, width), self.random(channels) if biased else None
        return self.errors(
            lambda x: convolve(x, weight, bias, self.layout, self.tails, silu=silu),
            lambda x, tail: conv_reference(x, weight.cpu(), None if bias is None else bias.cpu(), tail, silu),
            [self.random(self.rows, 2 * channels)[:, channels:]],
            self.tails,
        )


@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize("seed", [*range(7), RICH])
def test_every_sequence_gets_what_it_would_alone(seed, stores):
    case = Case(seed, stores, SHAPE._replace(width=2 + seed % 3, key_heads=4 >> seed % 3))
    assert max(case.conv_errors(biased=seed % 2, silu=seed % 4 < 2)) < 1e-6
    assert max(case.delta_errors()) < 1e-5


def test_the_rich_case_has_several_stages_and_sources():
    case = Case(RICH, stores=False)
    assert (len(case.layout.stages), len(set(case.sources))) == (3, 2)


def test_a_nan_stays_in_its_own_sequence():
    layout = recurrent_layout(pack_forest([[1] * 9, [2] * 3]), width=4, device="cpu")
    x = torch.rand(12, 2)
    x[:9] = torch.nan
    heads = convolve(x, torch.ones(2, 4), None, layout, silu=True)[:, None]
    assert delta_rule(heads, heads, heads, -x[:, :1], x[:, :1], layout)[9:].isfinite().all()


@pytest.mark.parametrize("stores", [False, True])
def test_bf16_is_only_rounded(stores):
    case = Case(RICH, stores, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert max(*case.conv_errors(biased=True, silu=True), *case.delta_errors()) < 6e-3


@pytest.mark.gpu
@pytest.mark.no_sim("fla-core's autotuned kernels")
@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize("backend", ["torch", "fla"])
def test_on_a_gpu(backend, stores):
    if backend == "fla" and (obstacle := fla_obstacle(torch.device("cuda"))):
        pytest.skip(obstacle)
    case = Case(RICH, stores, RecurrentShape(512, 4, 2, 4, 128, 128), torch.bfloat16, "cuda")
    assert max(*case.conv_errors(biased=False, silu=True), *case.delta_errors(backend)) < 2e-2


@pytest.mark.large
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the kernels themselves")
@pytest.mark.filterwarnings("ignore:Triton is not supported")
@pytest.mark.parametrize("stores", [False, True])
def test_fla_in_the_interpreter(monkeypatch, stores):
    pytest.importorskip("fla.ops.gated_delta_rule")
    import triton.language as tl
    from triton.runtime.autotuner import Autotuner

    class Counter(int):
        """The kernels cast their loops' counters, which in the interpreter are plain integers."""

        def to(self, dtype):
            return tl.full([], int(self), dtype)

    monkeypatch.setattr(Autotuner, "prune_configs", lambda self, _: self.configs[:1])
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0])
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda self, key, configs, measure: measure())
    for name in [name for name in sys.modules if name.startswith("fla.ops")]:
        monkeypatch.setitem(vars(sys.modules[name]), "range", lambda *limits: map(Counter, range(*limits)))
    assert max(Case(RICH, stores, RecurrentShape(8, 4, 1, 2, 16, 16)).delta_errors("fla")) < 1e-5


def test_a_long_stem_is_computed_once_and_a_short_one_in_each_branch():
    for stem, stages, tokens in (CHUNK, 2, CHUNK + 8 * 5), (3, 1, 8 * (3 + 5)):
        layout = recurrent_layout(pack_forest([[0] * stem + [n] * 5 for n in range(8)]), width=4, device="cpu")
        assert (len(layout.stages), sum(len(stage.rows) for stage in layout.stages)) == (stages, tokens)


def test_the_backward_pass_keeps_what_the_budget_counts():
    shape, tokens, saved = SHAPE._replace(channels=52), 200, {}
    layout = recurrent_layout(pack_forest([range(tokens)]), width=4, device="cpu")
    x, g, beta = (torch.rand(tokens, size, requires_grad=True) for size in (52, 4, 4))

    def note(tensor):
        if tensor.is_floating_point() and tensor.shape[:1] == (tokens,):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        assert tensor.numel() <= x.numel()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        q, k, v = convolve(x, torch.ones(52, 4), None, layout, silu=True).split([16, 16, 20], 1)
        delta_rule(q.view(-1, 2, 8), k.view(-1, 2, 8), v.view(-1, 4, 5), -g, beta, layout)
    assert sum(saved.values()) == tokens * shape.saved_bytes(torch.float32)


@pytest.mark.parametrize(
    ("capability", "version", "runs"), [((9, 0), "3.6.0", False), ((9, 0), "3.7.1", True), ((8, 0), "3.6.0", True)]
)
def test_fla_is_left_out_where_it_would_refuse_the_backward_pass(monkeypatch, capability, version, runs):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", version)
    monkeypatch.setattr(delta_fla, "find_spec", lambda name: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    obstacle = fla_obstacle.__wrapped__(torch.device("cuda"))
    assert obstacle is None if runs else "Triton 3.7.1" in obstacle


@pytest.mark.parametrize(
    ("live", "sources", "targets", "message"),
    [
        ([1, 0, 1], None, None, "every descendant of a live node"),
        ([0, 1, 1], None, None, "sources must say"),
        ([1, 1, 1], [1, 2], None, "the same source"),
        ([1, 1, 1], None, [3, 3], "the same target"),
        ([0, 0, 1], [1, 1], [2, 0], "must have a live node"),
        ([1, 1, 1], [1], None, r"sources must be torch.int64 \[2\]"),
        ([1, 1, 1], None, [-1, 0], "must not be negative"),
    ],
)
def test_a_layout_that_cannot_be_right_is_refused(live, sources, targets, message):
    slots = (given and torch.tensor(given) for given in (sources, targets))
    with pytest.raises(ValueError, match=message):
        recurrent_layout(pack_forest([[1, 2], [1, 3]]), torch.tensor(live).bool(), *slots, width=4, device="cpu")


def test_inputs_that_do_not_fit_the_layout_are_refused():
    case = Case(0, stores=True)
    q, k, v, g, beta = case.delta_inputs()
    for message, inputs, states in [
        ("needs states", (q, k, v, g, beta), None),
        ("states must be torch.float32 with at least", (q, k, v, g, beta), case.states[:2]),
        ("v must hold the layout's", (q, k, v[1:], g, beta), case.states),
        ("a multiple", (q, k, v[:, :3], g[:, :3], beta[:, :3]), case.states),
        ("cannot be differentiated", (q, k, v.clone().requires_grad_(), g, beta), case.states),
    ]:
        with pytest.raises(ValueError, match=message):
            delta_rule(*inputs, case.layout, states)
    with pytest.raises(ValueError, match=r"weight \[C, 4\]"):
        convolve(case.random(case.rows, 6), torch.ones(6, 3), None, case.layout, case.tails, silu=False)
