import random
from dataclasses import dataclass

import pytest
import torch

from binac_fast.engine.graphs import captured
from binac_kernels.attention import decode, decode_attention, plan_decode, tree_attention
from binac_kernels.attention.reference import decode_attention_reference
from binac_kernels.forest import pack_forest
from tests.kernels.attention_cases import assert_near, fan, poison_new_buffers, poisoned, random_sequences  # noqa: F401

pytestmark = pytest.mark.usefixtures("poison_new_buffers")

BACKENDS = ["auto", "torch", "triton"]
UNUSED = 2**30  # in the table past a row's length


@dataclass
class Step:
    """A row for each sequence, whose slots are its nodes in a random order, then `padding` rows."""

    sequences: list[list[int]]
    heads: tuple[int, int] = (4, 2)
    size: int = 16
    dtype: torch.dtype = torch.float32
    device: torch.device | str = "cpu"
    padding: int = 0

    def __post_init__(self):
        torch.manual_seed(0)
        self.forest = pack_forest(sorted(self.sequences))
        self.slots = torch.randperm(len(self.forest)) + 1
        rows = [self.slots[self.forest.path(index)] for index in range(len(self.sequences))]
        rows += [torch.zeros(1, dtype=torch.int64)] * self.padding
        self.table = torch.nn.utils.rnn.pad_sequence(rows, True, UNUSED).to(self.device, torch.int32)
        self.lengths = torch.tensor([len(row) for row in rows], dtype=torch.int32, device=self.device)
        self.q = poisoned(len(rows), self.heads[0], self.size, self.dtype, self.device)
        self.k, self.v = (
            poisoned(len(self.slots) + 1, self.heads[1], self.size, self.dtype, self.device) for _ in "kv"
        )
        self.plan = plan_decode(self.table, self.lengths, self.heads[0] // self.heads[1])

    def arguments(self):
        return self.q, self.k, self.v, self.table, self.lengths, self.plan

    def expected(self, **options):
        floats = (x.cpu().double() for x in (self.q, self.k, self.v))
        return decode_attention_reference(*floats, self.table.cpu(), self.lengths.cpu(), **options)

    def check(self, backend, **options):
        out = decode_attention(*self.arguments(), backend=backend, **options)
        assert out.dtype == self.dtype
        assert_near(out, self.expected(**options))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(12))
def test_random_batches(backend, seed, triton_device):
    rng = random.Random(seed)
    sequences = random_sequences(rng, rng.randint(1, 19), rng.choice([3, 90]))
    heads, size = rng.choice([(1, 1), (6, 2), (7, 1), (8, 1)]), rng.choice([16, 24, 128, 256])
    dtype = torch.float16 if seed % 2 or size > 64 else torch.float32
    step = Step(sequences, heads, size, dtype, triton_device, padding=rng.randint(0, 3))
    step.check(backend, softcap=rng.choice([None, 1.5]), window=rng.choice([None, None, 1, 5, 70]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_more_heads_in_a_group_than_a_block_holds(backend, triton_device):
    Step(fan(5, [3, 2]), (71, 1), dtype=torch.float16, device=triton_device).check(backend, scale=0.4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("window", [None, 36])
def test_a_plan_holds_as_lengths_grow(backend, window, triton_device):
    step = Step(fan(40, [35, 35, 38]), (4, 1), device=triton_device)
    final = step.lengths.clone()
    step.plan = plan_decode(step.table, final - 37, 4)  # two rows are equal so far, and part later
    for missing in (37, 20, 0):
        step.lengths = final - missing
        step.check(backend, window=window)


def test_a_plan_ignores_entries_past_the_lengths():
    table = torch.tensor([[1, 2, 3, 0, 0], [1, 2, 3, 0, 0], [1, 2, 4, 5, 0], [6, 2, 4, 5, 0]], dtype=torch.int32)
    plan = plan_decode(table, torch.tensor([3, 3, 4, 4], dtype=torch.int32), 16)
    assert plan.tolist() == [[[0, 3, 2, 0], [0, 3, 2, 0], [0, 0, 2, 0], [0, 0, 0, 0]]]


@pytest.mark.parametrize("window", [None, 10])
def test_triton_reads_only_what_it_needs_and_a_shared_prefix_once(window, triton_device):
    step = Step(fan(50, [3, 9, 4]), (8, 1), device=triton_device)
    expected = step.expected(window=window)
    step.k, step.v = (torch.cat([x, x[:1] * torch.nan]) for x in (step.k, step.v))
    step.table[1:, :50] = step.table[0, : 53 - (window or 53)] = len(step.k) - 1
    assert_near(decode_attention(*step.arguments(), window=window, backend="triton"), expected)


def test_torch_path_in_several_passes(monkeypatch):
    monkeypatch.setattr(decode, "GATHERED_ELEMENTS", 1000)
    Step(fan(5, [9, 1, 4, 7, 2])).check("torch")


def test_offsets_past_int32(triton_device):
    step = Step(fan(3, [2, 1]), (2, 1), dtype=torch.float16, device=triton_device)
    pool = torch.empty(2**26 + 16, 2, 1, 16, dtype=torch.float16, device=triton_device).unbind(1)
    for large, small in zip(pool, (step.k, step.v), strict=True):
        large[2**26 : 2**26 + len(small)] = small
    out = decode_attention(step.q, *pool, step.table + 2**26, step.lengths, step.plan, backend="triton")
    assert_near(out, step.expected())


def test_agrees_with_tree_attention():
    step, options = Step(fan(6, [3, 1, 8])), {"softcap": 2.0, "window": 5}
    leaves = step.forest.nodes[step.forest.offsets[1:] - 1]
    q = torch.zeros(len(step.forest), 4, 16).index_copy(0, leaves, step.q)
    out = tree_attention(q, step.k[step.slots], step.v[step.slots], step.forest, **options)
    torch.testing.assert_close(decode_attention(*step.arguments(), **options), out[leaves])


@pytest.mark.parametrize("backend", BACKENDS)
def test_runs_on_the_meta_device(backend):
    q, k, v, table, lengths, plan = (x.to("meta") for x in Step(fan(6, [3, 1])).arguments())
    assert plan_decode(table, lengths, 2).shape == plan.shape
    assert decode_attention(q, k, v, table, lengths, plan, backend=backend).shape == q.shape


def test_torch_path_needs_no_values_off_the_cpu():
    q, k, v, table, lengths, _ = (x.to("meta") for x in Step(fan(6, [3, 1])).arguments())
    assert decode._decode_torch(q, k, v, table, lengths, 1.0, 2.0, 3, None).shape == q.shape


@pytest.mark.parametrize("backend", BACKENDS)
def test_opcheck(backend, triton_device):
    step = Step(fan(6, [3, 1]), device=triton_device)
    torch.library.opcheck(torch.ops.binac.decode_attention, (*step.arguments(), 0.25, 2.0, 4, backend))
    torch.library.opcheck(torch.ops.binac.plan_decode, (step.table, step.lengths, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("size", "heads"), [(64, (9, 3)), (96, (4, 4)), (128, (14, 2)), (256, (8, 1))])
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "window": 200}])
@pytest.mark.large
def test_bf16_in_a_cuda_graph(backend, size, heads, options):
    sequences = [[problem, *row] for problem in range(7) for row in fan(255, range(20, 300, 35))]
    step = Step(sequences, heads, size, torch.bfloat16, "cuda", padding=8)
    final = step.lengths.clone()
    step.lengths.copy_((final - 19).clamp(min=1))
    step.plan.copy_(plan_decode(step.table, step.lengths, heads[0] // heads[1]))
    step.check(backend, **options)
    graph, out = captured(lambda: decode_attention(*step.arguments(), backend=backend, **options))
    step.lengths.copy_(final)
    graph.replay()
    assert_near(out, step.expected(**options))
