"""The C++ path of tree attention against fp64, on every instruction set that this CPU has."""

import pytest
import torch

from binac_kernels import pack_forest, tree_attention, tree_layout
from binac_kernels.attention import tree_torch
from tests.kernels.attention_cases import TreeCase, assert_near, fan
from tests.kernels.test_cpu import dtype, fenced, instruction_set, spaced  # noqa: F401


def partly_context(prefix=70, replies=(33, 1, 20), **fields):
    forest = pack_forest(fan(prefix, replies))
    return TreeCase(forest, forest.positions >= prefix // 2, **fields)


def test_auto_leaves_the_torch_path_to_other_dtypes(monkeypatch):
    monkeypatch.delattr(tree_torch, "forward")
    monkeypatch.delattr(tree_torch, "backward")
    partly_context().check("auto")


@pytest.mark.parametrize("seed", range(18))
def test_random_forests(seed):
    case, options = TreeCase.draw(200 + seed, 6 if seed % 2 else 70)
    case.check("auto", **options)


@pytest.mark.parametrize(("seed", "size"), list(enumerate([1, 23, 64, 16, 71, 136])))
def test_bf16(seed, size):
    case, options = TreeCase.draw(300 + seed, 70, size=size, dtype=torch.bfloat16)
    case.check("auto", **options)


@pytest.mark.parametrize(
    ("size", "heads", "options"),
    [
        (1, (2, 2), {}),
        (23, (35, 1), {"window": 49}),
        (64, (9, 3), {"softcap": 2.0}),
        (256, (8, 1), {}),
        (300, (1, 1), {"softcap": 50.0, "window": 2}),
    ],
)
def test_head_shapes(size, heads, options):
    partly_context(heads=heads, size=size).check("auto", **options)


@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("trunk", [0, 2], ids=["trunk first", "trunk last"])
def test_a_branch_at_every_position(trunk, window):
    TreeCase(pack_forest([[trunk] * depth + [1] for depth in range(80)]), heads=(1, 1)).check("auto", window=window)


def test_a_long_row():
    case = TreeCase(pack_forest([[0] * 1500]), heads=(2, 1))
    inputs = [x.detach().double().requires_grad_() for x in case.inputs]
    by_head = (x.transpose(0, 1) for x in inputs)
    out = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(0, 1)
    for actual, expected in zip(case.run(), (out, *torch.autograd.grad(out, inputs, case.d_out.double())), strict=True):
        assert_near(actual, expected)


def test_scores_whose_rounding_exceeds_the_range_of_exp():
    out, *gradients = (case := partly_context()).run(scale=1e10 / 3)
    assert_near(out, case.expected(scale=1e10 / 3)[0])
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("arrange", [fenced, spaced])
@pytest.mark.parametrize("size", [21, 22])
def test_memory_beside_the_inputs_is_not_read(arrange, size, dtype):  # noqa: F811
    case = partly_context(size=size, dtype=dtype)
    case.inputs = [arrange(x.detach()).requires_grad_() for x in case.inputs]
    case.d_out, case.context = arrange(case.d_out), tuple(map(fenced, case.context))
    case.layout = case.layout._make(arrange(x) if arrange is fenced and x.ndim else x for x in case.layout)
    case.check("auto", window=40)


def test_a_pool_with_offsets_past_int32():
    case = partly_context(4, (2, 1), heads=(2, 1))
    expected = case.expected()
    pool = torch.empty(2**31 + 2**20).view(-1, 2, 1, 16).unbind(1)  # only the pages that are written take memory
    far = case.slots + 2**26
    for large, small in zip(pool, case.context, strict=True):
        large[far] = small[case.slots]
    case.context, case.layout = pool, tree_layout(case.forest, case.queries, far, device="cpu")
    for actual, wanted in zip(case.run(), expected, strict=True):
        assert_near(actual, wanted)


@pytest.mark.parametrize("heads", [(9, 3), (8, 1)])
@pytest.mark.parametrize("options", [{}, {"softcap": 3.0, "window": 60}])
def test_results_do_not_depend_on_the_threads(heads, options, dtype):  # noqa: F811
    case = partly_context(150, (60, 1, 45, 17), heads=heads, size=40, dtype=dtype)
    torch.set_num_threads(1)
    expected = case.run(**options)
    for threads in (2, 5, 16):
        torch.set_num_threads(threads)
        assert all(map(torch.equal, case.run(**options), expected))


@pytest.mark.parametrize(
    ("table", "index", "value", "message"),
    [
        ("positions", 0, -1, "path must lie within"),
        ("positions", -1, 10**6, "path must lie within"),
        ("path_starts", 2, -1, "path must lie within"),
        ("ends", 1, 1, "ends must lie"),
        ("ends", 1, 6, "ends must lie"),
        ("path_addresses", slice(None), 5, "outside k or the cache"),
        ("path_addresses", slice(None), ~12, "outside k or the cache"),
        ("query_tiles", (0, 0), 1, "each row once"),
        ("query_tiles", (0, 1), 6, "each row once"),
    ],
)
def test_a_damaged_layout_is_refused(table, index, value, message):
    case = partly_context(4, (2, 1))  # 5 rows, and a pool of 12 slots
    getattr(case.layout, table)[index] = value
    with pytest.raises(ValueError, match=message):
        tree_attention(*case.inputs, case.layout, context=case.context)
