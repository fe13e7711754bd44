"""The dtypes that mixed-precision code passes. Autocast may cast an op's inputs, and nothing inside it."""

from contextlib import nullcontext

import pytest
import torch

import binac_kernels as ops
from binac_kernels.head import reference
from tests.kernels.attention_cases import TreeCase, fan
from tests.kernels.head_cases import ON_GPU, assert_near, head_inputs, poisoned_buffers, wide  # noqa: F401

pytestmark = pytest.mark.parametrize(("device", "backend"), [("cpu", "auto"), ("cpu", "torch"), *ON_GPU])
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
backward_regions = pytest.mark.parametrize("inside", [False, True], ids=["backward outside", "backward inside"])


@backward_regions
@pytest.mark.parametrize("dtypes", [(FP32, BF16), (BF16, FP32), (FP32, FP32), (FP16, FP32)])
def test_the_head(device, backend, dtypes, inside):
    *drawn, targets = head_inputs(6, 24, 50, device)
    inputs = [x.detach().to(dtype).requires_grad_() for x, dtype in zip(drawn, dtypes, strict=True)]
    reward = torch.randn(6).to(device, BF16)
    exact = wide(*(x.to(BF16) if device == "cuda" else x for x in inputs))
    with torch.autocast(device, BF16):
        logits = ops.head_logits(*inputs)
        logp, _ = ops.token_logprobs(*inputs, targets, 0.7, 9.0, backend=backend)
        loss = ops.policy_loss(*inputs, targets, None, reward, backend=backend).loss
    with torch.autocast(device, BF16) if inside else nullcontext():
        grads = torch.autograd.grad(loss + logp.sum(), inputs)
    exact_logp, _ = reference.token_logprobs(*exact, targets, 0.7, 9.0)
    exact_loss = reference.policy_loss(*exact, targets, None, reward).loss
    assert logits.dtype == logp.dtype == loss.dtype == FP32
    assert_near(logits, reference.head_logits(*exact))
    assert_near(logp, exact_logp)
    assert tuple(grad.dtype for grad in grads) == dtypes
    for grad, expected in zip(grads, torch.autograd.grad(exact_loss + exact_logp.sum(), exact), strict=True):
        assert_near(grad, expected, 1e-5 if grad.dtype == FP32 and device == "cpu" else 1e-2)


@pytest.mark.no_sim("autocast of torch's own ops")
def test_sampling_widens_the_logits_of_a_linear_layer(device, backend):
    hidden, weight, _ = head_inputs(6, 24, 50, device)
    uniform = torch.rand(6, device=device)
    with torch.autocast(device, BF16):
        logits = torch.nn.functional.linear(hidden, weight).detach()
        drawn = ops.sample_tokens(logits, uniform, 0.7, backend=backend)
    assert logits.dtype == BF16
    torch.testing.assert_close(drawn, reference.sample_tokens(logits.float(), uniform, 0.7))


@backward_regions
@pytest.mark.parametrize("pool", [None, FP32, FP16])
def test_tree_attention_gives_the_bits_of_its_cast_inputs(device, backend, pool, inside):
    forest = ops.pack_forest(fan(9, [5, 1, 7]))
    case = TreeCase(forest, forest.positions >= 9 if pool else None, dtype=pool or BF16, device=device)
    inputs = [x.detach().to(dtype).requires_grad_() for x, dtype in zip(case.inputs, (FP32, FP32, BF16), strict=True)]
    case.inputs = [x.detach().to(case.dtype).requires_grad_() for x in inputs]
    with torch.autocast(device, BF16):
        out = ops.tree_attention(*inputs, case.layout, context=case.context, backend=backend)
    with torch.autocast(device, BF16) if inside else nullcontext():
        grads = torch.autograd.grad(out, inputs, case.d_out)
    expected, *expected_grads = case.run(backend=backend)
    torch.testing.assert_close(out, expected, atol=0, rtol=0)
    for x, grad, wanted in zip(inputs, grads, expected_grads, strict=True):
        torch.testing.assert_close(grad, wanted.to(x.dtype), atol=0, rtol=0)
