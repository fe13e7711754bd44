"""A planted fault of each kind that the simulated device is there to catch."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from binac_fast.engine.graphs import captured
from sim import device
from sim.state import DeviceError
from tests.sim import kernels
from tests.sim.kernels import copy

pytestmark = pytest.mark.sim


def ones(*shape):
    return torch.ones(shape, device="cuda")


MIXED = {
    "add": lambda: ones(2) + torch.ones(2),
    "matmul": lambda: ones(2, 2) @ torch.ones(2, 2),
    "cat": lambda: torch.cat([ones(2), torch.tensor([1.0])]),
    "gather": lambda: ones(2).gather(0, torch.tensor([0])),
    "out": lambda: torch.neg(ones(2), out=torch.empty(2)),
    "a host scalar written": lambda: torch.zeros(()).add_(ones(2).sum()),
    "a host tensor indexed": lambda: torch.ones(2)[ones(1).long()],
    "host values scattered": lambda: ones(2).index_put_([ones(1).long()], torch.ones(1)),
}
SYNCS = {
    "item": lambda x: x[0].item(),
    "if": lambda x: bool(x.any()),
    "nonzero": lambda x: x.nonzero(),
    "a mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "synchronize": lambda x: torch.cuda.synchronize(),
    "inside a custom op": kernels.scaled_by_first,
}
COPIES = {
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "tensor": lambda x: torch.tensor([1.0], device="cuda"),
    "copy_": lambda x: x.copy_(torch.ones(2)),
    "pinned": lambda x: x.copy_(torch.ones(2).pin_memory(), non_blocking=True),
    "a list of indices": lambda x: x[[0, 1]],
    "one element set": lambda x: x.__setitem__(0, 1.0),
}


@pytest.mark.parametrize("fault", MIXED)
def test_mixed_devices(fault):
    with pytest.raises(DeviceError, match="same device"):
        MIXED[fault]()


def test_host_memory_and_device_memory_do_not_pass_for_each_other():
    with pytest.raises(DeviceError, match="copy_kernel cannot be accessed"):
        copy(torch.ones(4), ones(4))
    with pytest.raises(TypeError, match="to numpy"):
        ones(2).numpy()


@pytest.mark.parametrize("fault", SYNCS)
def test_a_sync_in_a_capture(fault):
    x = ones(2)
    with pytest.raises(DeviceError, match=r"a sync .* capturing"):
        captured(lambda: SYNCS[fault](x))


@pytest.mark.parametrize("fault", COPIES)
def test_a_copy_in_a_capture(fault):
    x = ones(2)
    with pytest.raises(DeviceError, match=r"a copy .* capturing"):
        captured(lambda: COPIES[fault](x))


def test_a_kernel_compiled_in_a_capture():
    source, target = ones(3).half(), ones(3)
    with pytest.raises(DeviceError, match="compiling copy_kernel"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        copy(source, target)


def test_a_graph_destroyed_in_a_capture():
    old = [captured(lambda: ones(2))]
    with pytest.raises(DeviceError, match="destroyed"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        old.clear()


def test_a_warm_up_on_another_stream_than_the_capture():
    x = ones(2, 2)
    with torch.cuda.stream(torch.cuda.Stream()):
        x @ x
    with (
        pytest.raises(DeviceError, match="cuBLAS's workspace"),
        torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()),
    ):
        x @ x


@pytest.mark.parametrize("read", [torch.neg, lambda x: x[1:] + 1, lambda x: copy(x, torch.empty_like(x))])
def test_a_replay_over_a_freed_buffer(read):
    model = SimpleNamespace(weight=ones(4))
    graph, _ = captured(lambda: read(model.weight))
    graph.replay()
    model.weight = model.weight * 2
    with pytest.raises(DeviceError, match="freed after the capture"):
        graph.replay()


@pytest.mark.parametrize("rebind", [lambda x: setattr(x, "data", ones(4)), lambda x: x.resize_(4096)])
def test_a_replay_over_a_rebound_buffer(rebind):
    weight = ones(4)
    graph, _ = captured(lambda: weight * 2)
    still_allocated = weight.detach()
    rebind(weight)
    with pytest.raises(DeviceError, match="rebound"):
        graph.replay()
    assert still_allocated.is_cuda


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_load_out_of_bounds(shift):
    with pytest.raises(DeviceError, match="out-of-bounds load in copy_kernel"):
        copy(ones(5), ones(5), shift=shift)


def test_a_store_or_an_atomic_out_of_bounds():
    with pytest.raises(DeviceError, match="out-of-bounds store"):
        copy(ones(6), ones(5), count=6)
    with pytest.raises(DeviceError, match="out-of-bounds atomic"):
        kernels.count_kernel[(1,)](ones(3), torch.arange(4, device="cuda"), 4)


def test_a_grid_too_large():
    with pytest.raises(DeviceError, match="exceeds CUDA's limits"):
        kernels.copy_kernel[(1, 65536)](ones(4), ones(4), 4, 0, 4)


def test_undefined_values_show():
    total = ones(1)
    kernels.unguarded_sum_kernel[(1,)](ones(3), total, 3, 4)
    for undefined in (total, torch.empty(3, device="cuda"), total.new_empty(3), torch.empty_like(total)):
        assert undefined.isnan().all()


def test_pinned_memory_reused_before_its_copy_is_done():
    staging = torch.ones(4, pin_memory=True)
    staging.to("cuda", non_blocking=True)
    staging.numpy()[0] = 2
    with pytest.raises(DeviceError, match="overwritten before"):
        torch.cuda.synchronize()


@pytest.mark.parametrize("read", [torch.sum, torch.Tensor.tolist, lambda x: x[0].item()])
def test_pinned_memory_read_before_its_copy_is_done(read):
    host = ones(4).to("cpu", non_blocking=True)
    with pytest.raises(DeviceError, match="used before"):
        read(host)
    assert not (host.numpy() == 1).any()
    torch.cuda.synchronize()
    assert host.tolist() == [1] * 4


def test_more_memory_than_the_card_has(monkeypatch):
    monkeypatch.setattr(device, "card", replace(device.card, memory=device.allocated + 6000))
    first = ones(1000)
    with pytest.raises(torch.OutOfMemoryError):
        first + 1
    del first
    assert ones(1000).sum() == 1000
