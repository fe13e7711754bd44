"""Whatever kernel fails to compile or computes wrongly, its op alone falls back, and the run trains rightly."""

import sys
from dataclasses import replace
from types import ModuleType
from unittest.mock import Mock

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from binac_fast.cli import main
from binac_fast.engine import self_check
from binac_fast.engine.decode import DecodeBatch
from binac_fast.engine.ranks import World
from binac_fast.engine.self_check import Workload, checked_decoder, example_contexts, variants
from binac_fast.engine.self_check.check import Check
from binac_fast.engine.self_check.record import Record
from binac_fast.errors import UserError
from binac_fast.model.loading import Pretrained
from binac_fast.model.runtime import Runtime
from sim import device
from tests.sim.planted import FAULTS, OPS, compile_error, pipelined, tenth_too_much
from tests.sim.runs import BRIEF, assert_right_gradients, train
from tests.tiny import save_model

pytestmark = pytest.mark.sim

NEXT = {"tree_attention": "varlen"}  # after Triton, if not torch
each_fault = pytest.mark.parametrize("fault", FAULTS)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BINAC_CACHE", str(tmp_path / "cache"))


def choose(model, op, trains=True):
    runtime = replace(Runtime.on("cuda"), trains=trains)
    work = Workload.filling(runtime.device, Pretrained(str(model)).spec, 16, 2)
    return variants.choose_variant(op, work, runtime, Record.find(work, runtime), World())


def start(model, backend="auto"):
    files, runtime = Pretrained(str(model)), Runtime.on("cuda", backend)
    work = Workload.filling(runtime.device, files.spec, 16, 2)
    return checked_decoder(files.decoder, work, runtime, example_contexts(files.chat()), ["reply"], World())


@each_fault
@pytest.mark.parametrize("kernel", OPS)
def test_a_faulty_kernels_op_takes_its_next_variant(tiny_model, monkeypatch, kernel, fault):
    FAULTS[fault](monkeypatch, {kernel})
    choice = choose(tiny_model("gemma"), OPS[kernel])
    assert choice.taken == NEXT.get(OPS[kernel], "torch")
    assert ("does not compile" if fault == "compile_error" else "limit") in choice.rejected["triton"].summary


@each_fault
@pytest.mark.parametrize("kernel", ["products_kernel", "queries_kernel", "dkv_kernel", "split_kernel"])
def test_a_fault_of_pipelining_leaves_the_cautious_kernel(tiny_model, monkeypatch, kernel, fault):
    FAULTS[fault](monkeypatch, {kernel}, pipelined)
    choice = choose(tiny_model("gemma"), OPS[kernel])
    assert (choice.taken, list(choice.rejected)) == ("cautious", ["triton"])


def test_flash_attn_comes_before_torchs_attention_if_it_is_installed(tiny_model, monkeypatch):
    def attend(q, k, v, *sizes, softmax_scale, causal, window_size, softcap, deterministic):
        assert causal and not softcap
        return varlen_attn(q, k, v, *sizes, scale=softmax_scale, window_size=window_size, enable_gqa=True)

    monkeypatch.setitem(sys.modules, "flash_attn", library := ModuleType("flash_attn"))
    monkeypatch.setattr(variants, "find_spec", sys.modules.get)
    library.flash_attn_varlen_func = attend
    compile_error(monkeypatch, OPS)
    assert choose(tiny_model("gemma3_text"), "tree_attention").taken == "flash-attn"


def test_a_softcap_rules_out_torchs_fused_attention(tiny_model, monkeypatch):
    compile_error(monkeypatch, OPS)
    choice = choose(tiny_model("gemma2"), "tree_attention")
    assert choice.taken == "torch" and "softcap" in choice.rejected["varlen"].summary


def test_inference_checks_no_backward_pass(tiny_model, monkeypatch):
    compile_error(monkeypatch, {"products_kernel", "dkv_kernel", "qkv_backward_kernel", "add_norm_backward_kernel"})
    choices = [choose(tiny_model("gemma"), op, trains=False) for op in dict.fromkeys(OPS.values())]
    assert {choice.taken for choice in choices} == {"triton"}


def test_a_check_that_runs_out_of_memory_is_repeated_on_fewer_tokens(tiny_model, monkeypatch):
    compare, runtime, sizes = variants.compare_op, Runtime.on("cuda"), []

    def tight(op, variant, work, runtime):
        sizes.append(work.tokens)
        if work.tokens > 300:
            raise torch.OutOfMemoryError
        return compare(op, variant, work, runtime)

    monkeypatch.setattr(variants, "compare_op", tight)
    work = Workload(Pretrained(str(tiny_model("gemma"))).spec, 16, 2, 1000)
    assert variants.choose_variant("gate", work, runtime, Record.find(work, runtime), World()).taken == "triton"
    assert sizes == [1000, 500, 250]


def test_a_variant_that_crashes_the_gpu_is_left_out_at_the_next_start(tiny_model, monkeypatch):
    def dead():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with monkeypatch.context() as patch:
        compile_error(patch, {"dkv_kernel"}, pipelined)
        patch.setattr(torch.cuda, "synchronize", dead)
        with pytest.raises(UserError, match=r"tree_attention on triton crashed the GPU.*start again"):
            choose(tiny_model("gemma"), "tree_attention")
    assert choose(tiny_model("gemma"), "tree_attention").taken == "cautious"


def test_a_crash_in_the_whole_model_leads_to_plain_torch_at_the_next_start(tiny_model, monkeypatch):
    def crash(decoder, *_):
        if decoder.runtime.backend != "torch":
            monkeypatch.setattr(torch.cuda, "synchronize", Mock(side_effect=RuntimeError))
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return [Check("model", 0, 1)]

    synchronize = torch.cuda.synchronize
    monkeypatch.setattr(variants, "compare_op", lambda *_: [Check("op", 0, 1)])
    monkeypatch.setattr(self_check, "compare_model", crash)
    with pytest.raises(UserError, match="the model on the chosen variants crashed the GPU"):
        start(tiny_model("gemma"))
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert start(tiny_model("gemma"))[1].model.taken == "plain torch"


def test_too_little_memory_is_not_blamed_on_the_kernels(tiny_model, monkeypatch):
    monkeypatch.setattr(self_check, "compare_model", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(UserError, match="too little of the GPU's memory"):
        start(tiny_model("gemma"), "torch")


def test_heads_too_wide_for_triton_take_torchs_attention(tmp_path, monkeypatch):
    monkeypatch.setattr(self_check, "compare_model", lambda *_: [Check("model", 0, 1)])
    monkeypatch.setattr(
        Workload, "ops", lambda work, _: {op: (op, work) for op in ("tree_attention", "decode_attention")}
    )
    decoder, _ = start(save_model(tmp_path / "model", "gemma", head_dim=512))
    assert decoder.runtime.variants == {"tree_attention": "torch", "decode_attention": "torch"}


def test_a_graph_that_cannot_be_captured_leaves_eager_passes(tiny_model, monkeypatch):
    def refuse(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(DecodeBatch, "capture", refuse)
    decoder, kernels = start(tiny_model("gemma"), "torch")
    assert not decoder.runtime.graphs
    assert "without CUDA graphs (RuntimeError: operation not permitted" in str(kernels)


def test_doctor_lists_the_choices(tiny_model, monkeypatch, capsys):
    compile_error(monkeypatch, OPS.keys() - {"sum_kernel", "pick_kernel", "tally_kernel", "cut_kernel"})
    assert main(["doctor", "--model", str(tiny_model("gemma"))]) == 1
    out, err = capsys.readouterr()
    for line in ("gate: torch", "tree_attention: varlen (closest", "sample: triton (closest", "x = helper(y)"):
        assert line in out
    assert "training takes the variants that passed" in err


def assert_trains_rightly(model, out, capsys, **changes):
    run = train(model, out, BRIEF | {"top_p": 0.9, "draft_tokens": 1, "eval_size": 0} | changes)
    for name in ("actor", "critic"):
        for step in range(2):
            assert_right_gradients(run, name, step)
    assert run.counts["replays"] > run.counts["captures"] > 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Kernels: "))
    assert "decoding in CUDA graphs" in line
    return line


def test_a_run_with_every_kernel_wrong_has_right_gradients(tiny_model, tmp_path, monkeypatch, capsys):
    tenth_too_much(monkeypatch, OPS)
    line = assert_trains_rightly(tiny_model("gemma"), tmp_path / "run", capsys)
    assert all(f"{op} on {NEXT.get(op, 'torch')} (" in line for op in OPS.values())


def test_plain_torch_decodes_in_graphs_too(tiny_model, tmp_path, capsys):
    before = device.counts["kernels"]
    assert "plain torch" in assert_trains_rightly(tiny_model("gemma"), tmp_path / "run", capsys, kernels="torch")
    assert device.counts["kernels"] == before


@pytest.mark.large
@each_fault
@pytest.mark.parametrize("kernel", OPS)
def test_a_run_with_one_faulty_kernel_has_right_gradients(tiny_model, tmp_path, monkeypatch, capsys, kernel, fault):
    FAULTS[fault](monkeypatch, {kernel})
    line = assert_trains_rightly(tiny_model("gemma"), tmp_path / "run", capsys)
    assert line.startswith(f"Kernels: {OPS[kernel]} on {NEXT.get(OPS[kernel], 'torch')} (")
    assert "; the rest on Triton;" in line and line.count(" on torch (") <= 1
