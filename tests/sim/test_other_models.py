"""Recurrent layers and the general decoder through the CUDA path, against transformers + PEFT in fp32."""

import pytest
import torch

from binac_fast.engine import self_check
from binac_fast.engine.ranks import World
from binac_fast.engine.self_check import Workload, checked_decoder, example_contexts
from binac_fast.engine.self_check.record import Record
from binac_fast.engine.self_check.variants import choose_variant
from binac_fast.model.loading import Pretrained
from binac_fast.model.runtime import Runtime
from sim import CARDS, device
from tests.sim.planted import FAULTS, FURTHER_OPS, OPS, tenth_too_much
from tests.sim.runs import BRIEF, assert_right_gradients, train
from tests.sweep.models import load_stock, save_tiny
from tests.tiny import relative_error, twin_logp

pytestmark = pytest.mark.sim


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BINAC_CACHE", str(tmp_path / "cache"))


def train_rightly(model, out, capsys, **changes):
    """Train for two steps, compare gradients and log-probs, and return the run and its line about the kernels.

    It runs in fp32, since in bf16 rounding moves these tiny models' gradients by 5%, in transformers too.
    """
    run = train(model, out, BRIEF | {"draft_tokens": 0, "eval_size": 0, "dtype": "float32"} | changes)
    for name in ("actor", "critic"):
        for step in range(2):
            assert_right_gradients(run, name, step)
    replies, twin = [example.completion for example in run.backwards["actor"][1][0].examples], run.twin("actor", 1)
    with torch.no_grad():
        theirs = torch.cat([twin_logp(twin, reply) for reply in replies])
    assert relative_error([x for reply in replies for x in reply.logp], theirs) < 1e-5
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Kernels: "))
    return run, line


def kernels_of(run):
    return {launch.kernel for launch in run.launches.values()}


def start(files, backend):
    runtime = Runtime.on("cuda", backend)
    work, contexts = Workload.filling(runtime.device, files.spec, 16, 2), example_contexts(files.chat())
    return checked_decoder(files.decoder, work, runtime, contexts, ["reply"], World(), timed=False)


def choose(model, op):
    runtime = Runtime.on("cuda")
    work = Workload.filling(runtime.device, Pretrained(str(model)).spec, 16, 2)
    return choose_variant(op, work, runtime, Record.find(work, runtime), World())


@pytest.mark.large
def test_packed_qwen3_5_trains_on_kernels_and_graphs(tiny_model, tmp_path, capsys):
    run, line = train_rightly(tiny_model("qwen3_5"), tmp_path / "run", capsys, top_p=0.9)
    assert line.endswith("decoding in CUDA graphs") and run.counts["replays"] > run.counts["captures"] > 0
    assert kernels_of(run) == (OPS | FURTHER_OPS).keys()
    assert run.launches.keys() - run.checked == set()


@pytest.mark.large
def test_gemma_4_trains_in_graphs_with_only_its_wide_heads_on_torch(tmp_path, capsys):
    model = load_stock(save_tiny(tmp_path / "model", "gemma4_text", global_head_dim=512))
    for layer in model.model.layers:  # Gemma 4 does not scale its scores, so random ones would magnify rounding
        layer.self_attn.q_norm.weight.data *= layer.self_attn.head_dim**-0.5
    model.save_pretrained(tmp_path / "model")
    run, line = train_rightly(tmp_path / "model", tmp_path / "run", capsys)
    assert line.count(" on torch (") == line.count("_attention with heads of 512 on torch (") == 2
    assert line.endswith("the rest on Triton; decoding in CUDA graphs") and run.counts["replays"] > 0
    assert {"split_kernel", "dkv_kernel", "projection_kernel", "_geglu_tanh_backward_kernel"} <= kernels_of(run)


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_5_text", {"decoder": "general", "adapter_scope": "all"}),
        ("qwen3_5_text", {"micro_batch_tokens": 4}),
        ("lfm2", {}),
        ("gpt_oss", {"draft_tokens": 1}),
        ("qwen3_next", {}),
    ],
)
def test_other_models_train_rightly(tmp_path, capsys, name, changes):
    _, line = train_rightly(save_tiny(tmp_path / "model", name), tmp_path / "run", capsys, **changes)
    assert "doctor" not in line


@pytest.mark.large
def test_a_general_model_with_every_kernel_wrong_has_right_gradients(tmp_path, capsys, monkeypatch):
    model = save_tiny(tmp_path / "model", "qwen3_5_text")
    tenth_too_much(monkeypatch, {*OPS, *FURTHER_OPS, "_swiglu_backward_kernel"})
    run, line = train_rightly(model, tmp_path / "run", capsys, decoder="general")
    for op in ("linear", "liger", "tree_attention", "decode_attention", "head", "sample", *FURTHER_OPS.values()):
        assert f"{op} on torch (" in line
    assert run.counts["replays"] > 0


@pytest.mark.parametrize(
    ("name", "decoder"),
    [
        ("qwen3_5", "packed"),
        *(pytest.param(name, "general", marks=pytest.mark.large) for name in ("qwen3_5", "gemma4", "gpt_oss")),
    ],
)
def test_no_check_fails_in_bf16(tmp_path, monkeypatch, name, decoder):
    monkeypatch.setattr(self_check.model, "REPLY_TOKENS", 3)
    checked, kernels = start(Pretrained(str(save_tiny(tmp_path / "model", name)), decoder), "auto")
    assert not kernels.faults and checked.runtime.graphs, str(kernels)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kernel", FURTHER_OPS)
def test_a_faulty_kernel_of_qwen3_5_leaves_torch(tiny_model, monkeypatch, kernel, fault):
    FAULTS[fault](monkeypatch, {kernel})
    choice = choose(tiny_model("qwen3_5"), FURTHER_OPS[kernel])
    assert choice.taken == "torch" and ("does not compile" if fault == "compile_error" else "limit") in choice.reason


@pytest.mark.parametrize(
    ("kernel", "op"),
    [("products_kernel", "linear"), ("projection_kernel", "split"), ("_rms_norm_backward_kernel", "liger")],
)
def test_a_wrong_kernel_in_a_general_model_leaves_torch(tmp_path, monkeypatch, kernel, op):
    tenth_too_much(monkeypatch, {kernel})
    choice = choose(save_tiny(tmp_path / "model", "gpt2"), op)
    assert choice.taken == "torch" and "limit" in choice.reason


@pytest.mark.parametrize(("card", "graphs"), [("h100", True), ("4090", False)])
def test_experts_decode_in_graphs_only_where_they_do_not_wait_for_the_host(tmp_path, monkeypatch, card, graphs):
    monkeypatch.setattr(device, "card", CARDS[card])
    monkeypatch.setattr(self_check.model, "REPLY_TOKENS", 3)
    before = device.counts["captures"]
    decoder, kernels = start(Pretrained(str(save_tiny(tmp_path / "model", "qwen3_moe"))), "torch")
    assert decoder.runtime.graphs == (device.counts["captures"] > before) == graphs and not kernels.faults
    assert ("without CUDA graphs (the model's code waits for the host)" in str(kernels)) != graphs
