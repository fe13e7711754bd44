"""Inputs and fixtures that the tests of the head's ops share."""

import itertools

import pytest
import torch

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = [pytest.param("cuda", name, id=f"cuda-{name}", marks=pytest.mark.gpu) for name in ("auto", "torch")]
ON_TRITON = pytest.param(TRITON_DEVICE, "triton", marks=pytest.mark.gpu(interpreted=True))
everywhere = pytest.mark.parametrize(("device", "backend"), [("cpu", "auto"), ("cpu", "torch"), ON_TRITON, ON_GPU[1]])


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """Seed torch, and have `torch.empty` return NaN so that reading what was never written shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def head_inputs(tokens, size, vocab, device="cpu", dtype=torch.float32, spread=3.0):
    """Logits with a deviation of about `spread`; the first target is the vocabulary's last token."""
    hidden = torch.randn(tokens, size).to(device, dtype).requires_grad_()
    weight = (torch.randn(vocab, size) * spread / size**0.5).to(device, dtype).requires_grad_()
    targets = torch.randint(vocab, (tokens,)).to(device)
    targets[:1] = vocab - 1
    return hidden, weight, targets


def with_logits(logits, target, device):
    """One row whose logits are exactly those given."""
    hidden = torch.ones(1, 1, device=device, requires_grad=True)
    return hidden, torch.tensor(logits, device=device)[:, None], torch.tensor([target], device=device)


def wide(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def assert_near(actual, expected, tolerance=1e-5):
    """Equal to within `tolerance` of the largest expected entry."""
    assert actual.shape == expected.shape
    assert (actual.double() - expected).abs().max() <= tolerance * expected.abs().max()


def peak_bytes(function):
    """The most CPU memory that torch holds at once for `function`."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
