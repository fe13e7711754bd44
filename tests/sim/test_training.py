"""Bi-NAC on a tiny Gemma through the CUDA path: two steps, an evaluation and a resumed third, against transformers +
PEFT in fp32 on the adapters that the run exported. Then every kernel that it launched is compiled."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import binac_fast
from binac_fast.cli import main
from binac_fast.engine.engine import Engine
from binac_fast.runs.folder import read_log
from binac_fast.types import Update
from sim import CARDS, device
from sim.aot import SPILL_LIMIT, compile_ahead
from tests.commands import as_flags, small
from tests.tiny import load_base, relative_error, save_model, twin_grads, twin_logp

pytestmark = pytest.mark.sim

GEMMA_2B_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256}
BRIEF = {"critique_template": "Hm?", "revision_template": "{feedback}", "problems": 1, "revisions": 1, "eval_size": 1}
FORMS = {
    "short": BRIEF | {"max_new_tokens": 3, "max_feedback_tokens": 2},
    "full-reply": {"adapter_scope": "reply", "eval_size": 2},
    "full-all": {"adapter_scope": "all", "eval_size": 2},
}
STEPS = 3


@dataclass
class Backward:
    update: Update
    grads: dict[str, torch.Tensor]


@dataclass
class Run:
    model: Path
    path: Path
    backwards: dict[str, list[Backward]]  # by adapter, one a step
    counts: dict[str, int]
    launches: list

    def checkpoint(self, step):
        return self.path / f"checkpoints/step-{step:06d}"

    def twin(self, name, step):
        return binac_fast.load_peft(load_base(self.model), self.checkpoint(step) / "adapters" / name, is_trainable=True)


@pytest.fixture(scope="module", params=FORMS)
def run(request, tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("gemma"), "gemma", **GEMMA_2B_HEADS)
    path, backwards, backward = tmp_path_factory.mktemp("run"), {"actor": [], "critic": []}, Engine.backward

    def noting(engine, update):
        sums = backward(engine, update)
        grads = {name: grad.cpu() for name, grad in engine.adapters[update.adapter].tensors(grad=True).items()}
        backwards[update.adapter].append(Backward(update, grads))
        return sums

    settings = small(model, path, lr=0.003, lora_rank=16, save_every=1, keep_checkpoints=STEPS + 1)
    settings |= {"task": "numbers", "cache_tokens": 4096} | FORMS[request.param]
    del settings["device"]  # it must be found
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "backward", noting)
        patch.setattr(device, "launches", {})
        before = device.counts.copy()
        assert main(["train", *as_flags(settings)]) == 0
        assert main(["train", "--out", str(path), "--resume", "--steps", str(STEPS)]) == 0
        return Run(model, path, backwards, device.counts - before, list(device.launches.values()))


def test_it_trained_evaluated_and_resumed_on_kernels_and_graphs(run):
    assert [line["step"] for line in read_log(run.path, "metrics")] == [1, 2, 3]
    assert {line["step"] for line in read_log(run.path, "eval")} >= {2, 3}
    assert load_file(run.checkpoint(STEPS) / "optimizer.safetensors")["actor.step"] == STEPS
    assert run.counts["replays"] > run.counts["captures"] > 0
    assert "*bf16" in {kind for launch in run.launches for kind, _ in launch.signature.values()}


@pytest.mark.parametrize("name", ["actor", "critic"])
@pytest.mark.parametrize("step", range(STEPS))
def test_log_probs_and_gradients_match_transformers_and_peft(run, name, step):
    update, ours = run.backwards[name][step].update, run.backwards[name][step].grads
    twin, examples = run.twin(name, step), update.examples
    expected = [twin_logp(twin, example.reply) for example in examples]
    sampled = [logp for example in examples for logp in example.reply.logp]
    assert relative_error(sampled, torch.cat(expected)) < 1e-2
    if step:  # a graph that still read the first weights would be seen
        with torch.no_grad(), twin.disable_adapter():
            assert relative_error(sampled, torch.cat([twin_logp(twin, e.reply) for e in examples])) > 1e-2

    gains = (e.weight * e.advantage(update.objective) * logp.sum() for e, logp in zip(examples, expected, strict=True))
    (-sum(gains)).backward()
    theirs = {key: grad for key, grad in twin_grads(twin).items() if step or "lora_B" in key}  # B starts at zero
    assert max(relative_error(ours[key], grad) for key, grad in theirs.items()) < 0.06


def test_every_launch_compiles_and_fits(run):
    """Hopper has tiles of its own, and the other cards share theirs."""
    archs = tuple(card.arch for card in CARDS.values() if (card.arch == 90) == (device.card.arch == 90))
    reports = compile_ahead([replace(launch, archs=archs) for launch in run.launches])
    print([(r.launch.kernel, r.spills) for r in reports])
    assert any("BLOCK_M" in report.launch.constexprs for report in reports)
    assert [report for report in reports if not report.fits or report.spills > SPILL_LIMIT] == []
