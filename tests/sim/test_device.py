"""What is right on a GPU runs on the simulated device, and gives what torch gives on the host."""

import copy as copying
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from binac_fast.engine.graphs import captured
from sim import device
from tests.sim import kernels

pytestmark = pytest.mark.sim


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to("cuda", dtype)


def test_results_and_gradients_lie_where_they_would():
    host = torch.ones(3, requires_grad=True)
    moved = host.to("cuda", torch.bfloat16)
    layer = torch.nn.Linear(3, 2).to("cuda", torch.bfloat16)
    (layer(moved)[1:] * torch.tensor(2.0)).sum().backward()
    with moved.device:
        made = [torch.arange(3), torch.tensor([1])]
    made += [moved[[0]], moved.new_tensor([1]), torch.zeros_like(host, device="cuda"), copying.deepcopy(layer).weight]
    assert {x.device for x in (moved, layer.weight.grad, *made)} == {torch.device("cuda", 0)}
    assert all(x.is_cpu for x in (host.grad, moved.cpu(), moved.new_zeros(1, device="cpu")))
    assert torch.equal(host.grad, 2 * layer.weight[1].float().cpu())


def test_another_thread_sees_the_device():
    x = randn(3, 3)

    def replayed():
        graph, product = captured(lambda: x @ x)
        graph.replay()
        return product

    with ThreadPoolExecutor(1) as thread:
        product = thread.submit(replayed).result()
        assert "same device" in str(thread.submit(torch.add, x, torch.ones(3)).exception())
    assert torch.equal(product, x @ x)


def test_memory_is_counted_once_and_given_back():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    x = torch.zeros(1000, device="cuda")
    view = (x + 1)[:10]
    assert torch.cuda.mem_get_info() == (device.card.memory - before - 8000, device.card.memory)
    del x, view
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 8000)


def test_a_capture_runs_nothing_and_each_replay_reads_its_buffers_anew():
    x, total, scale = randn(4, 4, dtype=torch.float32), torch.zeros(4, device="cuda"), torch.tensor(2.0)

    def step():
        kernels.add_copy_(total, (x @ x).sum(0) * scale + torch.ones(4, device="cuda"))
        return torch.where(total > 0, total, 0.0).max(0)

    graph, (largest, place) = captured(step)
    expected = 2 * (x @ x).sum(0) + 1  # from the warm-up alone
    torch.testing.assert_close(total, expected)
    assert largest.isnan()
    scale.fill_(5)  # a host scalar was passed by value
    for _ in range(2):
        x.normal_()
        graph.replay()
        expected += 2 * (x @ x).sum(0) + 1
        torch.testing.assert_close(total, expected)
        assert (largest, place) == tuple(total.relu().max(0))


def test_an_event_covers_the_copies_before_it_and_no_others():
    source, host = torch.arange(2.0, device="cuda"), torch.zeros(2, 2).pin_memory()
    before = device.counts.copy()
    host[0].copy_(source, non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    host[1].copy_(source.add_(5), non_blocking=True)
    event.synchronize()
    assert host[0].tolist() == [0, 1]
    assert not (host.numpy()[1] == [5, 6]).any()
    assert device.counts - before == {"non-blocking copies": 2, "syncs": 1, "ops": 1}
    source.cpu()
    assert host[1].tolist() == [5, 6]


def test_a_source_may_change_once_it_is_copied():
    pageable, pinned = torch.ones(2), torch.ones(2, pin_memory=True)
    first = pageable.to("cuda", non_blocking=True)
    pageable.zero_()
    second = pinned.to("cuda", non_blocking=True)
    torch.cuda.synchronize()
    pinned.zero_()
    assert (first + second).tolist() == [2, 2]


def test_gemms_with_an_fp32_result_in_a_graph_and_into_a_strided_view():
    a, b, wide = randn(5, 32), randn(32, 3), torch.zeros(5, 7, device="cuda")

    def multiply():
        torch.mm(a, b, out_dtype=torch.float32, out=wide[:, 2:5])
        return torch.addmm(wide[:, 2:5], a, b, out_dtype=torch.float32)

    graph, twice = captured(multiply)
    wide.zero_()
    graph.replay()
    exact = a.double() @ b.double()
    torch.testing.assert_close(wide, torch.nn.functional.pad(exact, (2, 2)).float())
    torch.testing.assert_close(twice, 2 * exact.float())


def test_triton_rounds_bf16_as_torch_does():
    x, y = randn(2, 256)
    exact = x.float()
    expected = [x * x - y, x * y - y, torch.where(x < y, -x, y), exact * 0.1, exact.tanh().bfloat16(), x.max()]
    for _ in range(2):  # the second launch takes the interpreter's shortcuts
        out = torch.empty(6, 256, device="cuda")
        kernels.arithmetic_kernel[(1,)](x, y, out, 0.1, 256)
        for row, wanted in zip(out, expected, strict=True):
            assert torch.equal(row, wanted.float().expand(256))


def test_a_bf16_dot_sums_in_fp32():
    (a, b), out = randn(2, 32, 32), torch.empty(32, 32, device="cuda")
    kernels.matmul_kernel[(1,)](a, b, out, 32)
    torch.testing.assert_close(out, (a.double() @ b.double()).float())


def test_a_single_masked_lane_takes_other_even_if_that_is_zero():
    out = torch.empty(3, device="cuda")
    kernels.or_else_kernel[(3,)](torch.full((3,), 7.0, device="cuda"), out, 1)
    assert out.tolist() == [0, 7, 2]


def test_atomics_add_every_lane():
    bins = torch.zeros(3, device="cuda")
    kernels.count_kernel[(2,)](bins, torch.tensor([2, 0, 2, 2], device="cuda"), 4)
    assert bins.tolist() == [2, 0, 6]


def test_launches_are_noted_as_triton_specialises_them(monkeypatch):
    monkeypatch.setattr(device, "launches", {})
    x = randn(64)
    for source, count in [(x, 32), (x, 32), (x[1:], 17), (x, 1)]:
        kernels.copy(source, x.clone(), count)
    noted = [(n.signature["source"], n.signature.get("count"), n.constexprs) for n in device.launches.values()]
    assert noted == [
        (("*bf16", "D"), ("i32", "D"), {"BLOCK": 32}),
        (("*bf16", ""), ("i32", ""), {"BLOCK": 32}),
        (("*bf16", "D"), None, {"count": 1, "BLOCK": 1}),
    ]
