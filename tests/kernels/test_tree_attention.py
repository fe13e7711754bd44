import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import TorchDispatchMode

from binac_kernels.attention import layout as layout_module
from binac_kernels.attention import tiles, tree_attention, tree_layout, tree_torch
from binac_kernels.forest import pack_forest
from tests.kernels.attention_cases import TreeCase, assert_near, fan, poison_new_buffers  # noqa: F401

pytestmark = pytest.mark.usefixtures("poison_new_buffers")
BACKENDS = ["auto", "torch", "triton"]


def replies_over_context(prefix=9, replies=(5, 1, 7), **fields):
    forest = pack_forest(fan(prefix, replies))
    return TreeCase(forest, forest.positions >= prefix, **fields)


@pytest.mark.parametrize("window", [None, 4])
def test_reference_is_causal_attention_on_each_sequence(window):
    case = TreeCase(pack_forest([[1, 2, 3, 4, 5, 6, 7], [1, 2, 8, 9, 9, 9], [1, 2, 8], [5, 2]]), dtype=torch.float64)
    out = case.expected(window=window, scale=0.7)[0]
    for index in range(4):
        path = case.forest.path(index)
        mask = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or len(path)))
        q, k, v = (x.detach()[path].transpose(0, 1) for x in case.inputs)
        expected = F.scaled_dot_product_attention(q, k, v, mask, scale=0.7, enable_gqa=True)
        assert_near(out[path], expected.transpose(0, 1))


def test_softcap_applies_to_the_scaled_score():
    q, k, v = (torch.tensor(x).view(2, 1, 1) for x in ([0.0, 1.0], [200.0, 0.0], [1.0, 0.0]))
    out = tree_attention(q, k, v, pack_forest([[1, 2]]), scale=0.01, softcap=2.0)
    assert out[1].item() == pytest.approx(0.82100, abs=1e-5)  # sigmoid(2 · tanh(1))


@pytest.mark.parametrize("seed", range(48))
def test_torch_path_on_random_forests(seed, monkeypatch):
    if seed % 4 == 0:
        monkeypatch.setattr(layout_module, "TORCH_TILE_ROWS", 5)
        monkeypatch.setattr(layout_module, "CPU_BATCH_PAIRS", 500)
    dtype = [torch.float64, torch.float32, torch.float64, torch.bfloat16, torch.float16][seed % 5]
    case, options = TreeCase.draw(seed, 6 if seed % 2 else 70, dtype=dtype)
    case.check("torch" if dtype == torch.float32 else "auto", **options)


@pytest.mark.parametrize("seed", range(12))
def test_triton_on_random_forests(seed, triton_device):
    dtype, longest = (torch.float16, 120) if seed % 4 else (torch.float32, 30)
    case, options = TreeCase.draw(100 + seed, longest, dtype=dtype, device=triton_device)
    case.check("triton", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_torchs_varlen_attention_on_random_forests(seed):
    case, options = TreeCase.draw(200 + seed, 70, dtype=torch.bfloat16, device="cuda")
    case.check("varlen", **options | {"softcap": None})


@pytest.mark.parametrize("seed", range(2))
def test_the_cautious_kernels_on_random_forests(seed, triton_device):
    case, options = TreeCase.draw(300 + seed, 60, dtype=torch.float16, device=triton_device)
    case.check("cautious", **options)


@pytest.mark.parametrize("table", ["HOPPER", "PORTABLE"])
@pytest.mark.parametrize(("size", "heads", "window"), [(64, (3, 1), None), (96, (2, 2), 100), (256, (2, 1), None)])
def test_triton_at_every_tile_shape(table, size, heads, window, triton_device, monkeypatch):
    if triton_device.type == "cpu":
        for module in ("tiles", "tree_triton"):
            monkeypatch.setattr(f"binac_kernels.attention.{module}.chip", lambda _: tiles.Chip(table == "HOPPER", 4))
    forest = pack_forest(fan(150, [63, 1, 111]))
    case = TreeCase(forest, forest.positions >= 71, heads, size, torch.float16, triton_device)
    case.check("triton", window=window, softcap=window and 2.0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [5, 32, 128])
def test_odd_and_large_heads_in_fp32(backend, size, triton_device):
    replies_over_context(heads=(7, 1), size=size, device=triton_device).check(backend, scale=0.3, window=10**12)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("trunk", [0, 2], ids=["trunk first", "trunk last"])
def test_a_branch_at_every_position(backend, trunk, triton_device):
    forest = pack_forest([[trunk] * depth + [1] for depth in range(80)])
    case = TreeCase(forest, heads=(1, 1), dtype=torch.float16, device=triton_device)
    case.check(backend)
    case.check(backend, window=7)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp2")  # of pairs that are then masked
@pytest.mark.parametrize("backend", BACKENDS)
def test_scores_far_beyond_the_range_of_exp(backend, triton_device):
    case = replies_over_context(device=triton_device)
    for x in (case.q, case.k, case.context[0]):
        x.detach().round_()  # exact products, since the scale would magnify their rounding
    for softcap in (None, 1.0):
        out, *gradients = case.run(backend=backend, scale=256.0, softcap=softcap)
        assert_near(out, case.expected(scale=256.0, softcap=softcap)[0])
        assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.filterwarnings("ignore:All-NaN", "ignore:invalid value")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_softcap_does_not_hide_a_nan(backend, triton_device):
    case = replies_over_context(device=triton_device)
    case.q.detach()[2, 1, 0] = torch.nan
    assert case.run(backend=backend, softcap=5.0)[0][2, 1].isnan().all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_strides_and_inputs_stay_as_they_were(backend, triton_device):
    case = replies_over_context(device=triton_device)
    case.inputs = [x.detach().permute(2, 1, 0).contiguous().permute(2, 1, 0).requires_grad_() for x in case.inputs]
    case.d_out = case.d_out[:1, :1].expand_as(case.d_out)
    tensors = [*case.inputs, *case.context, case.d_out]
    before = [x.clone() for x in tensors]
    case.check(backend)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sequences", [[], [[1, 2, 3]]])
def test_no_live_node(backend, sequences, triton_device):
    forest = pack_forest(sequences)
    case = TreeCase(forest, torch.zeros(len(forest), dtype=torch.bool), device=triton_device)
    assert [x.shape for x in case.run(backend=backend)] == [(0, 4, 16), (0, 4, 16), (0, 2, 16), (0, 2, 16)]


def test_offsets_past_int32(triton_device):
    forest = pack_forest(fan(3, [2, 1]))
    case = TreeCase(forest, forest.positions >= 2, (2, 1), dtype=torch.float16, device=triton_device)
    expected = case.expected()
    # Only the pages that are written take memory on a CPU.
    memory = torch.empty(2**31 + 2**20, dtype=torch.float16, device=triton_device)
    pool = memory.view(-1, 2, 1, 16).unbind(1)
    far = case.slots + 2**26
    for large, small in zip(pool, case.context, strict=True):
        large[far] = small[case.slots]
    case.context, case.layout = pool, tree_layout(forest, case.queries, far, device=triton_device)
    for index, x in enumerate(case.inputs):
        spread = memory.as_strided(x.shape, (2**31 // 3 + 22, 16, 1), 2**19 + 64 * index)
        case.inputs[index] = spread.copy_(x.detach()).detach().requires_grad_()
    for actual, wanted in zip(case.run(backend="triton"), expected, strict=True):
        assert_near(actual, wanted)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_repeat_bit_for_bit(backend, triton_device):
    case = TreeCase(pack_forest(fan(30, [9] * 8)), heads=(2, 1), dtype=torch.float16, device=triton_device)
    assert all(map(torch.equal, case.run(backend=backend), case.run(backend=backend)))


def test_backward_holds_the_pool_itself_and_no_copy():
    def saved_bytes(prefix):
        case, saved = replies_over_context(prefix), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            tree_attention(*case.inputs, case.layout, context=case.context)
        own = [x for x in saved if x.is_floating_point() and not any(x.is_set_to(cache) for cache in case.context)]
        return sum(x.untyped_storage().nbytes() for x in own)

    assert saved_bytes(300) == saved_bytes(3) > 0


class Usage(TorchDispatchMode):
    largest = calls = scores = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls += 1
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        if func is torch.ops.aten._softmax.default:
            self.scores += result.numel()
        return result


def usage(sequences, window=None):
    layout = tree_layout(pack_forest(sequences), device="cpu")
    x = torch.randn(len(layout.positions), 1, 4)
    with Usage() as used:
        out, lse = tree_torch.forward(x, x, x, None, layout, 1.0, None, window)
        tree_torch.backward(x, out, lse, x, x, x, None, layout, 1.0, None, window)
    used.largest = max(used.largest, *(table.numel() for table in layout))
    return used


def test_memory_is_linear_in_tokens():
    assert usage([[0] * 6000]).largest <= 64 * 6000


def test_unseen_keys_are_skipped():
    sequences = fan(200, [100] * 30)
    seen = (pack_forest(sequences).positions + 1).sum()
    assert 2 * seen <= usage(sequences).scores <= 2 * seen * 1.3  # two passes
    assert usage([[0] * 3000], window=100).scores <= 2 * 3000 * 160


def test_short_branches_share_their_ops():
    assert usage([[tree] * 7 for tree in range(100)]).calls < 2 * usage([[0] * 7]).calls


@pytest.mark.parametrize("backend", BACKENDS)
def test_opcheck(backend, triton_device):
    case = replies_over_context(device=triton_device)
    q, k, v = (x.detach().contiguous().requires_grad_() for x in case.inputs)
    rest = (*(cache.nan_to_num() for cache in case.context), list(case.layout), 0.25, 3.0, 6, backend)
    torch.library.opcheck(torch.ops.binac.tree_attention, (q, k, v, *rest, None))
    inputs = (q.detach(), k.detach(), v.detach(), *rest)
    out, lse = torch.ops.binac.tree_attention(*inputs, None)
    torch.library.opcheck(torch.ops.binac.tree_attention_backward, (torch.randn_like(out), out, lse, *inputs))


def test_opcheck_of_the_layout():
    case = replies_over_context()
    columns = case.forest.positions, case.forest.subtree_end, case.forest.nodes
    torch.library.opcheck(torch.ops.binac.tree_layout, (*columns, case.queries, case.slots, torch.device("cpu")))


def test_compiles_to_one_graph_for_any_size():
    compiled = torch.compile(tree_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, replies in enumerate([(150, 10, 70), (160, 30, 90, 4)]):
        case = replies_over_context(replies=replies)
        with shape_config.patch(use_duck_shape=False), torch._dynamo.config.patch(error_on_recompile=index > 0):
            torch.testing.assert_close(case.run(compiled, softcap=2.0, window=20), case.run(softcap=2.0, window=20))


def test_compiles_from_a_forest():
    case = TreeCase(pack_forest(fan(4, [3, 5])))
    case.layout = case.forest
    compiled = torch.compile(lambda *args, context: tree_attention(*args), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(case.run(compiled), case.run())


@pytest.mark.parametrize("fields", [{"size": 272}, {"dtype": torch.float64}])
def test_triton_names_its_limits(fields):
    with pytest.raises(ValueError, match='use backend="torch"'):
        replies_over_context(**fields).run(backend="triton")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("size", "heads"), [(64, (9, 3)), (96, (4, 4)), (128, (14, 2)), (256, (8, 1))])
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "window": 300}], ids=["plain", "context, softcap, window"])
@pytest.mark.large
def test_bf16_on_a_gpu(backend, size, heads, options):
    forest = pack_forest(fan(400, [130, 1, 63, 111]))
    case = TreeCase(forest, forest.positions >= 250 if options else None, heads, size, torch.bfloat16, "cuda")
    case.check(backend, **options)
    assert all(map(torch.equal, case.run(backend=backend, **options), case.run(backend=backend, **options)))
