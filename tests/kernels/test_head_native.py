"""The head's C++ steps and GEMMs against fp64, on every instruction set that this CPU has."""

import pytest
import torch

from binac_kernels.head import head_logits, reference, token_logprobs
from tests.kernels.head_cases import assert_near, head_inputs, wide
from tests.kernels.test_cpu import dtype, instruction_set  # noqa: F401


@pytest.mark.parametrize(("rows", "size", "vocabulary"), [(1, 1, 1), (13, 37, 63), (111, 71, 4201)])
@pytest.mark.parametrize(("temperature", "softcap"), [(1.0, None), (0.6, None), (1.3, 4.0)])
def test_log_probs_and_gradients(rows, size, vocabulary, temperature, softcap, dtype):  # noqa: F811
    """In bf16 the softmax is rounded before the second GEMM, which touches only the gradients."""
    *inputs, targets = head_inputs(rows, size, vocabulary, "cpu", dtype)
    exact, pull = wide(*inputs), torch.randn(rows)
    results = token_logprobs(*inputs, targets, temperature, softcap)
    expected = reference.token_logprobs(*exact, targets, temperature, softcap)
    assert_near(head_logits(*inputs), reference.head_logits(*exact))
    for actual, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(actual.double(), wanted, rtol=1e-5, atol=1e-5)
    gradients = torch.autograd.grad(results[0], inputs, pull), torch.autograd.grad(expected[0], exact, pull.double())
    for actual, wanted in zip(*gradients, strict=True):
        assert_near(actual, wanted, 1e-5 if dtype == torch.float32 else 1e-2)
