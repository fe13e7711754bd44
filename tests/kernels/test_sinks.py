"""Attention sinks, against a dense softmax in fp64 that has one more column."""

import pytest
import torch

from binac_kernels import decode_attention, pack_forest, plan_decode, tree_attention, tree_layout
from tests.kernels.attention_cases import assert_near, fan, poison_new_buffers  # noqa: F401

pytestmark = pytest.mark.usefixtures("poison_new_buffers")
FOREST, CONTEXT = pack_forest(fan(6, (5, 1, 7))), 6
CASES = pytest.mark.parametrize(
    ("backend", "dtype", "window"),
    [
        ("auto", torch.float32, 4),
        ("auto", torch.bfloat16, None),
        ("torch", torch.float32, None),
        ("torch", torch.float32, 4),
        ("triton", torch.float32, 4),
    ],
)


def inputs(dtype, device):
    torch.manual_seed(0)
    q, k, v = (torch.randn(len(FOREST), heads, 16) for heads in (4, 2, 2))
    return [x.to(device, dtype) for x in (q, k, v, torch.tensor([-30.0, 0.0, 2.0, 30.0]))]


def dense(q, k, v, sinks, window):
    nodes, positions = torch.arange(len(FOREST)), FOREST.positions
    seen = (nodes <= nodes[:, None]) & (nodes[:, None] < FOREST.subtree_end)
    seen &= positions[:, None] - positions < (window or len(FOREST))
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)).div(4).masked_fill(~seen, -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2).softmax(2)[..., :-1]
    return torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(2, 1))


@CASES
def test_on_a_forest_with_gradients(backend, dtype, window, triton_device):
    ours = [x.requires_grad_() for x in inputs(dtype, triton_device)]
    exact = [x.detach().cpu().double().requires_grad_() for x in ours]
    layout = tree_layout(FOREST, FOREST.positions >= CONTEXT, torch.arange(len(FOREST)), device=triton_device)
    live, pool = (x[CONTEXT:] for x in ours[:3]), (ours[1].detach(), ours[2].detach())
    out = tree_attention(*live, layout, context=pool, window=window, sinks=ours[3], backend=backend)
    expected, upstream = dense(*exact, window)[CONTEXT:], torch.randn(out.shape).to(dtype)
    assert_near(out.detach(), expected.detach())
    out.backward(upstream.to(triton_device))
    expected.backward(upstream.double())
    for mine, theirs in zip(ours[:3], exact, strict=False):
        assert_near(mine.grad[CONTEXT:], theirs.grad[CONTEXT:])
    assert_near(ours[3].grad, exact[3].grad)


@CASES
def test_in_decoding(backend, dtype, window, triton_device):
    q, k, v, sinks = inputs(dtype, triton_device)
    paths = [FOREST.path(index) for index in range(3)]
    table = torch.nn.utils.rnn.pad_sequence(paths, True).to(triton_device, torch.int32)
    lengths, last = table.new_tensor(list(map(len, paths))), [int(path[-1]) for path in paths]
    plan = plan_decode(table, lengths, 2)
    out = decode_attention(q[last], k, v, table, lengths, plan, window=window, sinks=sinks, backend=backend)
    assert_near(out, dense(*(x.cpu().double() for x in (q, k, v, sinks)), window)[last])


def test_sinks_that_cannot_be_applied_are_refused():
    q, k, v, sinks = inputs(torch.float32, "cpu")
    with pytest.raises(ValueError, match=r"sinks must be \[4\]"):
        tree_attention(q, k, v, FOREST, sinks=sinks[:2])
    with pytest.raises(ValueError, match="varlen backend has no sinks"):
        tree_attention(q, k, v, FOREST, sinks=sinks, backend="varlen")
