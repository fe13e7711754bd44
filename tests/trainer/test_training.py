"""Whole runs: what they leave behind, and how they end when they cannot learn."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file

import binac_fast
from binac_fast import UserError
from binac_fast.cli import main
from binac_fast.engine.decode import DecodeBatch
from binac_fast.engine.scheduler import Scheduler
from binac_fast.runs.folder import read_log
from tests.commands import TRAIN, as_flags, quick, small
from tests.tiny import load_base, relative_error, save_model


def weights(run, name="actor"):
    return load_file(run / "adapters" / name / "adapter_model.safetensors")


def moved(run, name="actor"):
    return any(tensor.any() for key, tensor in weights(run, name).items() if "lora_B" in key)


def test_the_command_trains_and_leaves_the_documented_files(tiny_model, tmp_path):
    flags = as_flags(small(tiny_model("gemma"), tmp_path))
    done = subprocess.run([*TRAIN, *flags], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    for words in ("scope reply", "Attempt", "Feedback", "Revision", "Before: accuracy", "After:  accuracy", "cut off"):
        assert words in done.stdout

    metrics, evaluations, samples = (read_log(tmp_path, log) for log in ("metrics", "eval", "samples"))
    assert [line["step"] for line in metrics] == [1, 2]
    assert {"step_time", "reward", "loss", "grad_norm", "entropy", "critic/grad_norm"} <= metrics[0].keys()
    assert [line["step"] for line in evaluations] == [0, 2]
    assert {"accuracy", "attempt_accuracy"} <= evaluations[0].keys()
    first = [line for line in samples if (line["step"], line["split"]) == (1, "train")]
    tree = [("attempt", "actor")] * 2 + [("feedback", "critic")] * 4 + [("revision", "actor")] * 8
    assert [(line["role"], line["adapter"]) for line in first] == tree * 2
    first.sort(key=lambda line: line["role"])
    assert metrics[0]["reward"] == sum(line["reward"] for line in first[12:]) / 16
    assert first[4]["reply"] in first[12]["messages"][-1]["content"]
    for name in ("actor", "critic"):
        assert moved(tmp_path, name)
        binac_fast.load_peft(load_base(tiny_model("gemma")), tmp_path / "adapters" / name)


def test_in_fp32_the_sampler_and_the_trainer_agree_after_an_update(tiny_model, tmp_path):
    run = binac_fast.train(**quick(tiny_model("gemma"), tmp_path, eval_size=0, dtype="float32"))
    assert run.metrics[1]["sampling/sampling_logp_difference/mean"] < 1e-5


@pytest.mark.parametrize("method", ["binac", "grpo"])
def test_a_tiny_model_learns_what_is_rewarded(tiny_model, tmp_path, method):
    (tmp_path / "letters.py").write_text(
        "def letters(completions, **_):\n    return [sum(map(str.islower, c)) / max(len(c), 1) for c in completions]"
    )
    settings = quick(tiny_model(), tmp_path / "run", method=method, steps=50, problems=4, lr=0.01, eval_size=0)
    run = binac_fast.train(**settings | {"reward": [f"{tmp_path}/letters.py:letters"]})
    assert run.metrics[-1]["reward"] > run.metrics[0]["reward"] + 0.3
    assert run.evaluations == []


@pytest.mark.parametrize("scope", ["reply", "all"])
def test_a_whole_step_through_the_triton_kernels(tmp_path, triton_device, scope):
    """The interpreter's time grows with the tokens and the heads, and these kernels zero the whole KV cache first."""
    model = save_model(tmp_path / "model", "gemma2", num_attention_heads=2, num_key_value_heads=1)
    sizes = {"steps": 1, "problems": 1, "max_new_tokens": 3, "max_feedback_tokens": 2, "eval_size": 0, "revisions": 1}
    sizes |= {"cache_tokens": 1024, "max_diagnostic_tokens": 1}
    texts = {"critique_template": "?", "revision_template": "{feedback}"}
    texts |= {"data": [{"prompt": f"{n}?"} for n in range(4)]}
    # In bf16 the two runs might sample different replies.
    common = sizes | texts | {"adapter_scope": scope, "device": triton_device.type, "dtype": "float32"}
    moments = {}
    for kernels in ("torch", "triton"):
        run = binac_fast.train(**small(model, tmp_path / kernels, kernels=kernels, **common))
        assert run.metrics[0]["grad_norm"] > 0
        moments[kernels] = load_file(run.path / "checkpoints/step-000001/optimizer.safetensors")
    for name in ("actor.exp_avg", "critic.exp_avg"):
        assert moments["torch"][name].any()
        assert relative_error(moments["triton"][name], moments["torch"][name]) < 1e-4


def test_a_run_without_any_advantage_stops_and_names_the_shares(tiny_model, tmp_path):
    with pytest.raises(
        UserError, match=r"no reply had an advantage in the last 3 steps.*% of the replies were cut off"
    ):
        binac_fast.train(**quick(tiny_model(), tmp_path / "long", "constant", steps=50, patience=3))
    assert len(read_log(tmp_path / "long", "metrics")) == 3
    with pytest.raises(UserError, match="0% unparsed"):
        binac_fast.train(**quick(tiny_model(), tmp_path / "short", "constant", steps=5))


def test_a_run_that_gets_everything_right_stops_as_a_success(tiny_model, tmp_path, capsys):
    assert (
        len(binac_fast.train(**quick(tiny_model(), tmp_path, "right_once_trained", steps=9, patience=2)).metrics) == 3
    )
    assert "every reply of the last 2 steps was right" in capsys.readouterr().out


def test_a_critic_that_never_got_a_gradient_is_reported(tiny_model, tmp_path, capsys):
    binac_fast.train(**quick(tiny_model(), tmp_path, critic_every=5))
    assert "The critic never got a gradient" in capsys.readouterr().out
    assert moved(tmp_path)
    assert not moved(tmp_path, "critic")


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(tiny_model, tmp_path):
    with pytest.raises(UserError, match="not finite"):
        binac_fast.train(**quick(tiny_model(), tmp_path, "huge", steps=9, save_every=1))
    assert read_log(tmp_path, "metrics")[0]["grad_norm"] is None
    assert not moved(tmp_path)


def ignore_the_adapters(monkeypatch):
    load = DecodeBatch.load
    monkeypatch.setattr(DecodeBatch, "load", lambda self, seats: load(self, [s._replace(adapter=-1) for s in seats]))


def sample_one_version_behind(monkeypatch):
    submit, versions = Scheduler.submit, {}

    def behind(self, request):
        if request.adapter.label not in versions:
            versions[request.adapter.label] = request.adapter.snapshot()
        request.adapter = versions[max((n for n in versions if n < request.adapter.label), default=min(versions))]
        submit(self, request)

    monkeypatch.setattr(Scheduler, "submit", behind)


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize(("fault", "method"), [(ignore_the_adapters, "binac"), (sample_one_version_behind, "grpo")])
def test_a_sampler_on_stale_weights_stops_the_run(tiny_model, tmp_path, monkeypatch, fault, method, staleness):
    fault(monkeypatch)
    settings = quick(tiny_model(), tmp_path, method=method, lr=0.01, steps=4, eval_size=0, max_staleness=staleness)
    with pytest.raises(UserError, match=r"log-probs differ.*--kernels torch"):
        binac_fast.train(**settings)
    assert len(read_log(tmp_path, "metrics")) == 1 + staleness  # the steps sampled by the starting weights


def test_long_problems_are_skipped_and_long_feedback_is_shortened(tiny_model, tmp_path, capsys):
    rows = [{"prompt": f"Question {n}?" * (500 if n == 0 else 1)} for n in range(6)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "held.jsonl").write_text('{"prompt": "Held out?"}\n')
    (tmp_path / "wordy.py").write_text(
        "def wordy(completions):\n    return [(len(c), 'Q' * 9999) for c in completions]"
    )
    files = {
        "data": tmp_path / "rows.jsonl",
        "eval_data": tmp_path / "held.jsonl",
        "reward": [f"{tmp_path}/wordy.py:wordy"],
    }
    run = binac_fast.train(**quick(tiny_model(), tmp_path / "run", max_diagnostic_tokens=10) | files)
    assert "left out: 1 training problems over 512 tokens" in capsys.readouterr().out
    assert run.metrics[0]["shortened"] >= 4
    request = next(s for s in read_log(run.path, "samples") if (s["split"], s["role"]) == ("train", "feedback"))
    assert request["messages"][0]["content"].startswith("Question")
    assert request["messages"][-1]["content"].startswith("Q" * 10 + "\n\nReview the answer")


def test_training_starts_from_an_adapter_with_its_rank_and_scope(tiny_model, tmp_path):
    first = binac_fast.train(**quick(tiny_model(), tmp_path / "first", method="grpo"))
    settings = quick(tiny_model(), tmp_path / "second", steps=0, init_adapter=first.path / "adapters/actor")
    del settings["lora_rank"]
    second = binac_fast.train(**settings)
    assert all(torch.equal(tensor, weights(second.path)[name]) for name, tensor in weights(first.path).items())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stesp", "3"], "unknown setting 'stesp'; did you mean"),
        (["--steps", "many"], "--steps: invalid int value"),
        (["--lr", "-1"], "--lr -1.0: Input should be greater than 0"),
        (["--lr", "nan"], "--lr nan"),
        (["--method", "ppo"], "unknown method 'ppo'"),
        (["--feedbacks", "1"], "give --feedbacks 2 or more"),
        (["--method", "grpo", "--critic", "frozen"], "--critic is a setting of --method binac"),
        (["--method", "grpo", "--group-size", "1"], "--group-size 1"),
        (["--model", "gemma2b"], "no folder, Hub id or alias"),
        (["--data", "absent.jsonl"], "absent.jsonl"),
        (["--reward", "absent.py:f"], "absent.py does not exist"),
        (["--config", "absent.toml"], "cannot read the config file absent.toml"),
        (["--max-new-tokens", "5000"], "2048 positions"),
        (["--lora-rank", "1000000000"], "--lora-rank 1000000000 need"),
        (["--problems", "1000000000"], "must not exceed"),
        (["--max-prompt-tokens", "1" + "0" * 30], "--max-prompt-tokens 1000"),
        (["--revision-template", "Again"], "must hold {feedback}"),
    ],
)
def test_bad_input_gives_one_line_and_leaves_nothing(tiny_model, tmp_path, capsys, flags, message):
    model = str(tiny_model())
    capsys.readouterr()  # saving it may have shown a progress bar
    try:
        status = main(["train", "--model", model, "--out", str(tmp_path / "run"), *flags])
    except SystemExit as stop:
        status = stop.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status
    assert message in line
    assert not (tmp_path / "run").exists()
