"""Whole runs through the loopback server, and the servers that a run must refuse."""

import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import binac_fast
from binac_fast import UserError
from binac_fast.model.loading import Pretrained
from tests.commands import small
from tests.tiny import save_model

GAP = "sampling/sampling_logp_difference/mean"


def train(server, out, **changes):
    settings = {"method": "grpo", "group_size": 3, "eval_size": 0, "lr": 0.01, "rollout_server": server.url}
    return binac_fast.train(quiet=True, **small(server.root, out) | settings | changes)


def weights(run, name="actor"):
    return load_file(run.path / "adapters" / name / "adapter_model.safetensors")


@pytest.fixture(autouse=True)
def short_probes(monkeypatch):
    monkeypatch.setattr("binac_fast.integrations.vllm.checks.PROBE_COPIES", 1)


def test_binac_trains_evaluates_and_solves(tiny_model, serve, tmp_path, exchange):
    server = serve(tiny_model("gemma"), logprobs_mode="processed_logprobs")
    settings = {"group_size": 2, "temperature": 0.8, "critic_temperature": 1.2, "beta": 0.1, "eval_size": 2}
    run = train(server, tmp_path, method="binac", dtype="float32", **settings)
    assert max(line[key] for line in run.metrics for key in (GAP, f"critic/{GAP}")) < 1e-4
    assert [line["step"] for line in run.evaluations] == [0, 2]
    for name in ("actor", "critic"):
        assert all(tensor.any() for tensor in weights(run, name).values())
    assert not server.adapters and not any(exchange.iterdir())

    for command in (binac_fast.evaluate, lambda **options: binac_fast.solve("What is 7?", **options)):
        before = len(server.requests)
        remote = command(run=run.path, quiet=True, rollout_server=server.url)
        assert len(server.requests) > before
        local = command(run=run.path, quiet=True)
        turns = [[line["reply"] for line in getattr(result, "samples", result)] for result in (remote, local)]
        assert turns[0] == turns[1]
        assert not server.adapters and not any(exchange.iterdir())


@pytest.mark.parametrize("staleness", [0, 1])
def test_grpo_resumes_exactly_on_the_same_server(tiny_model, serve, tmp_path, staleness):
    server = serve(tiny_model())
    whole = train(server, tmp_path / "whole", steps=3, max_staleness=staleness, dtype="float32")
    train(server, tmp_path / "parts", steps=1, max_staleness=staleness, dtype="float32")
    parts = train(server, tmp_path / "parts", steps=3, resume=True, dtype="float32")
    assert all(line[GAP] < 1e-4 and line["grad_norm"] > 0 for line in whole.metrics)
    torch.testing.assert_close(weights(parts), weights(whole), rtol=0, atol=0)
    names = [body["lora_name"] for body in server.bodies("load_lora_adapter")]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(("ending", "steps"), [({"steps": 5}, 5), ({"steps": 9, "token_budget": 1}, 1)])
def test_under_staleness_the_server_holds_only_the_versions_in_use(
    tiny_model, serve, tmp_path, exchange, ending, steps
):
    server, held = serve(tiny_model()), []

    def note(_, answer):
        held.append(len(server.adapters))
        return answer

    server.tamper = note
    run = train(server, tmp_path, max_staleness=1, problems=1, eval_size=1, eval_every=2, dtype="float32", **ending)
    assert [line["staleness"] for line in run.metrics] == [0, 1, 1, 1, 1][:steps]
    assert all(line[GAP] < 1e-4 for line in run.metrics)
    assert max(held) == 3  # those of two steps and of an evaluation
    assert not server.adapters and not any(exchange.iterdir())


def test_a_loaded_run_that_is_never_closed_cleans_up_at_exit(tiny_model, serve, tmp_path, exchange, monkeypatch):
    server = serve(tiny_model())
    run, url = train(server, tmp_path, steps=1), f"http://localhost:{server.server_port}"
    monkeypatch.setenv("no_proxy", "localhost")
    script = f"import binac_fast; m = binac_fast.load({str(run.path)!r}, rollout_server={url!r}); m.solve(['7?'])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "Traceback" not in done.stderr
    assert not server.adapters and not any(exchange.iterdir())


def test_a_bf16_server_passes_beside_an_fp32_trainer(tiny_model, serve, tmp_path):
    run = train(serve(tiny_model(), dtype=torch.bfloat16), tmp_path, dtype="float32")
    assert all(2e-3 < line[GAP] < 0.05 for line in run.metrics)


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_server_that_drifts_stops_the_run_before_the_update(tiny_model, serve, tmp_path, exchange, staleness):
    server = serve(tiny_model())

    def drift(route, answer):
        if len(server.bodies("load_lora_adapter")) > 2 and route == "completions":  # after the two probes
            logprobs = answer["choices"][0]["logprobs"]
            logprobs["token_logprobs"] = [value - 0.5 for value in logprobs["token_logprobs"]]
        return answer

    server.tamper = drift
    with pytest.raises(UserError, match=r"differ by 0.5 a token.*not applied; the rollout server"):
        train(server, tmp_path, max_staleness=staleness, dtype="float32")
    assert not server.adapters and not any(exchange.iterdir())


@pytest.mark.parametrize(
    ("flags", "settings", "words"),
    [
        ({"runtime_lora": False}, {}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"enable_lora": False}, {}, "start it with --enable-lora"),
        ({}, {"lora_rank": 24}, "--max-lora-rank 32"),
        ({"sees_files": False}, {}, "cannot read .*BINAC_ROLLOUT_FOLDER"),
        ({"max_model_len": 60}, {"max_new_tokens": 50}, r"takes 60 tokens.*--max-model-len \d+"),
        ({"api_key": "wanted"}, {}, "BINAC_ROLLOUT_API_KEY"),
        ({}, {"temperature": 0.7}, "ignore temperature 0.7.*--logprobs-mode processed_logprobs"),
        ({}, {"method": "binac", "critic_temperature": 0.9}, "ignore temperature 0.9"),
        ({"logprobs_mode": "processed_logits"}, {}, "logits in place of log-probs"),
        ({"logprobs_mode": "processed_logprobs"}, {"temperature": 0.001}, "from 0.01 to 2"),
        ({"logprobs_mode": "processed_logprobs"}, {"temperature": 3}, "from 0.01 to 2"),
    ],
)
def test_an_unfit_server_is_refused_before_the_weights_load(
    tiny_model, serve, tmp_path, exchange, monkeypatch, flags, settings, words
):
    monkeypatch.delattr(Pretrained, "decoder")
    with pytest.raises(UserError, match=words) as refusal:
        train(serve(tiny_model(), **flags), tmp_path / "run", **settings)
    assert "\n" not in str(refusal.value)
    assert not (tmp_path / "run").exists() and not any(exchange.iterdir())


def test_a_port_where_nothing_listens_is_refused(tiny_model, tmp_path):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="cannot be reached"):
            binac_fast.train(
                **small(tiny_model(), tmp_path, rollout_server=f"http://127.0.0.1:{held.getsockname()[1]}")
            )


def test_a_folder_that_cannot_be_written_is_named(tiny_model, serve, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BINAC_ROLLOUT_FOLDER", str(tmp_path / "file"))
    with pytest.raises(UserError, match=r"cannot write an adapter .*file: Not a directory"):
        train(serve(tiny_model()), tmp_path / "run")


def test_another_model_is_refused_by_name_or_by_its_log_probs(tiny_model, serve, tmp_path):
    model, other = (
        tiny_model(),
        save_model(tmp_path / "other", "gemma", head_dim=16, num_key_value_heads=2),
    )  # of the same shape
    with pytest.raises(UserError, match=f"serves '{other}', not .*--served-model-name {model.name}"):
        train(serve(other), tmp_path / "run", model=str(model))
    with pytest.raises(UserError, match="must hold the same weights"):
        train(serve(other, served_model_name=model.name), tmp_path / "run", model=str(model))


def test_a_server_that_skips_part_of_an_adapter_is_refused_unless_the_run_skips_it_too(
    tiny_model, serve, tmp_path, exchange
):
    server = serve(tiny_model(), lora_target_modules=("q_proj", "v_proj"))
    with pytest.raises(UserError, match=r"--lora-target-modules.*--target-modules"):
        train(server, tmp_path, dtype="float32")
    assert not server.adapters and not any(exchange.iterdir())
    run = train(server, tmp_path, target_modules=["q_proj", "v_proj"], dtype="float32")
    assert all(line[GAP] < 1e-4 and line["grad_norm"] > 0 for line in run.metrics)
