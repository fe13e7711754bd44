"""The start-up check passes right kernels, and catches a tenth too much in any one result."""

import pkgutil

import pytest
import torch

from binac_fast.cli.doctor import small_config
from binac_fast.engine.request import gap_limit
from binac_fast.engine.self_check import example_contexts, require_agreement, run_checks
from binac_fast.engine.self_check.ops import compare_ops
from binac_fast.errors import UserError
from binac_fast.model.backends.native import NativeBackend
from binac_fast.model.families import describe
from binac_fast.model.loading import Pretrained, SafetensorsWeights
from binac_fast.model.runtime import Runtime
from binac_fast.model.slots import AdapterSlots
from tests.tiny import make_engine


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_checks_pass(tiny_model, family, device):
    engine = make_engine(tiny_model(family), "reply", device=device)
    checks = list(run_checks(engine.decoder, example_contexts(engine.chat), ["reply"]))
    assert {"attention, dK", "head, gradient", "forward log-probs, scope reply"} <= {check.name for check in checks}
    assert [check for check in checks if not check.passed] == []


def scaled(function, index=None, argument=None):
    """`function`, with one of its results, or an argument that it writes, a tenth too large."""

    def faulty(*arguments, **keywords):
        result = function(*arguments, **keywords)
        (result[index] if argument is None else argument(arguments)).mul_(1.1)
        return result

    return faulty


FAULTS = {
    "attention, dQ": ("attention.tree_triton.backward", {"index": 0}),
    "attention, dK": ("attention.tree_triton.backward", {"index": 1}),
    "attention, dV": ("attention.tree_triton.backward", {"index": 2}),
    "head, gradient": ("head.steps_triton.finish", {"argument": lambda given: given[6]}),
    "qkv, dA of self_attn.q_proj": ("layer.linear_triton.low_rank_backward", {"argument": lambda given: given[5]}),
    "qkv, dB of self_attn.v_proj": ("layer.linear_triton.low_rank_backward", {"argument": lambda given: given[6][-9:]}),
}


@pytest.mark.parametrize(
    ("dtype", "rounding"), [(torch.float32, 1e-4), pytest.param(torch.bfloat16, 0.015, marks=pytest.mark.gpu)]
)
def test_triton_with_a_planted_fault_in_each_gradient_fails_just_those_at_bf16s_limit(
    tiny_model, triton_device, monkeypatch, dtype, rounding
):
    for target, where in FAULTS.values():
        function = pkgutil.resolve_name(f"binac_kernels.{target}")
        monkeypatch.setattr(f"binac_kernels.{target}", scaled(function, **where))
    spec, runtime = Pretrained(str(tiny_model("gemma"))).spec, Runtime(triton_device, dtype, "triton")
    errors = {check.name: check.value for check in compare_ops(spec, runtime, rank=4, slots=2)}
    assert all(errors[name] > 0.04 for name in FAULTS), errors
    assert all(error < rounding for name, error in errors.items() if "gradient" not in name and ", d" not in name)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_bf16s_rounding_stays_far_below_the_limit(family):
    checks = list(compare_ops(describe(small_config(family)), Runtime.on("cpu", "torch", "bfloat16"), 16, 2))
    assert 0 < max(check.value / check.limit for check in checks) < 0.5


def test_a_model_that_an_adapter_barely_moves_raises_no_alarm(tiny_model, monkeypatch):
    files, read = Pretrained(str(tiny_model())), SafetensorsWeights.read

    def louder(weights, name, *shape):
        return read(weights, name, *shape) * (4096 if "embed" in name else 1)

    monkeypatch.setattr(SafetensorsWeights, "read", louder)
    require_agreement(files.decoder(Runtime.on("cpu", "auto", "bfloat16")), files.chat(), "reply")


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_stale_adapters_are_caught_at_a_gpus_limit(tiny_model, family, monkeypatch):
    engine, hold, first = make_engine(tiny_model(family), "reply"), AdapterSlots.hold, {}
    monkeypatch.setattr("binac_fast.engine.self_check.model.gap_limit", lambda dtype: gap_limit(torch.bfloat16))
    require_agreement(engine.decoder, engine.chat, "reply")

    def stale(adapters):
        return hold(
            engine.decoder.slots, [adapter and first.setdefault(adapter, adapter.snapshot()) for adapter in adapters]
        )

    monkeypatch.setattr(engine.decoder.slots, "hold", stale)
    with pytest.raises(UserError, match="after an update"):
        require_agreement(engine.decoder, engine.chat, "reply")


def test_on_a_cpu_the_projections_are_compared_with_torchs(tiny_model, monkeypatch):
    engine, project = make_engine(tiny_model("gemma"), "reply"), NativeBackend.project
    assert not isinstance(engine.decoder.plain().backend, NativeBackend)
    monkeypatch.setattr(NativeBackend, "project", lambda *arguments: project(*arguments) * 1.01)
    with pytest.raises(UserError, match=r"disagree.*--kernels torch"):
        require_agreement(engine.decoder, engine.chat, "reply")


def test_a_compile_error_is_shown_down_to_its_reason(tiny_model, monkeypatch):
    def fail(*_):
        raise RuntimeError("at 61:4:\n    x = helper(y)\n        ^") from ValueError("at 3:1:\nout of shared memory")

    engine = make_engine(tiny_model(), "reply")
    monkeypatch.setattr(NativeBackend, "gate", fail)
    with pytest.raises(UserError, match=r"(?s)--kernels torch.*61:4.*helper\(y\).*out of shared memory"):
        require_agreement(engine.decoder, engine.chat, "reply")
