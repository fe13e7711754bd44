"""Bi-NAC on a tiny Gemma through the CUDA path: two steps, an evaluation and a resumed third, against transformers +
PEFT in fp32 on the adapters that the run exported. Then every kernel that it launched is compiled."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import binac_fast
from binac_fast.cli import main
from binac_fast.engine.engine import Engine
from binac_fast.runs.folder import read_log
from sim import CARDS, device
from sim.aot import SPILL_LIMIT, compile_ahead
from tests.commands import as_flags, small
from tests.tiny import load_base, relative_error, save_model, twin_grads, twin_logp

pytestmark = pytest.mark.sim

BRIEF = {"critique_template": "Hm?", "revision_template": "{feedback}", "problems": 1, "revisions": 1, "eval_size": 1}
# Query heads, and settings. As in gemma-2b, which has 8, they are 256 wide and share one KV head.
FORMS = {
    "short": (2, BRIEF | {"max_new_tokens": 3, "max_feedback_tokens": 2}),
    "full": (8, {"eval_size": 2}),
    "scope_all": (2, BRIEF | {"adapter_scope": "all"}),
    "exact": (2, BRIEF | {"dtype": "float32"}),
}
STEPS = 3
LIMITS = {"bfloat16": (0.01, 0.05), "float32": (1e-5, 1e-4)}  # relative errors of the log-probs, and of each gradient
CHANCE = random.Random(0)


def chance(completions, **_):
    """No two replies get the same reward, so that every update has a gradient."""
    return [CHANCE.random() for _ in completions]


@dataclass
class Run:
    model: Path
    path: Path
    dtype: str
    backwards: dict[str, list]  # by adapter, each step's update and gradients
    counts: dict[str, int]
    launches: list

    def checkpoint(self, step):
        return self.path / f"checkpoints/step-{step:06d}"

    def twin(self, name, step):
        return binac_fast.load_peft(load_base(self.model), self.checkpoint(step) / "adapters" / name, is_trainable=True)


@pytest.fixture(scope="module", params=FORMS)
def run(request, tmp_path_factory):
    heads, changes = FORMS[request.param]
    model = save_model(tmp_path_factory.mktemp("gemma"), "gemma", num_attention_heads=heads, head_dim=256)
    path, backwards, backward = tmp_path_factory.mktemp("run"), {"actor": [], "critic": []}, Engine.backward

    def noting(engine, update):
        sums = backward(engine, update)
        grads = {name: grad.cpu() for name, grad in engine.adapters[update.adapter].tensors(grad=True).items()}
        backwards[update.adapter].append((update, grads))
        return sums

    settings = small(model, path, lr=0.003, lora_rank=16, save_every=1, keep_checkpoints=STEPS + 1)
    settings |= {"task": "numbers", "reward": [f"{__file__}:chance"], "cache_tokens": 4096} | changes
    dtype = changes.get("dtype", "bfloat16")
    del settings["device"]  # it must be found
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "backward", noting)
        patch.setattr(device, "launches", {})
        before = device.counts.copy()
        assert main(["train", *as_flags(settings)]) == 0
        assert main(["train", "--out", str(path), "--resume", "--steps", str(STEPS)]) == 0
        return Run(model, path, dtype, backwards, device.counts - before, list(device.launches.values()))


def test_it_trained_evaluated_and_resumed_on_kernels_and_graphs(run):
    assert [line["step"] for line in read_log(run.path, "metrics")] == [1, 2, 3]
    assert {line["step"] for line in read_log(run.path, "eval")} >= {2, 3}
    assert load_file(run.checkpoint(STEPS) / "optimizer.safetensors")["actor.step"] == STEPS
    assert run.counts["replays"] > run.counts["captures"] > 0
    types = {kind for launch in run.launches for kind, _ in launch.signature.values()}
    assert ("*bf16" in types) == (run.dtype == "bfloat16")


@pytest.mark.parametrize("name", ["actor", "critic"])
@pytest.mark.parametrize("step", range(STEPS))
def test_log_probs_and_gradients_match_transformers_and_peft(run, name, step):
    (update, ours), twin = run.backwards[name][step], run.twin(name, step)
    logp_limit, gradient_limit = LIMITS[run.dtype]
    replies = [example.reply for example in update.examples]
    sampled, expected = [x for reply in replies for x in reply.logp], [twin_logp(twin, reply) for reply in replies]
    error = relative_error(sampled, torch.cat(expected))
    assert error < logp_limit
    if step:  # the updates were large enough to tell a graph that still read the first weights
        with torch.no_grad(), twin.disable_adapter():
            assert relative_error(sampled, torch.cat([twin_logp(twin, reply) for reply in replies])) > 2 * error

    terms = []
    for example, logp in zip(update.examples, expected, strict=True):
        twin.zero_grad()
        (-example.weight * example.advantage(update.objective) * logp.sum()).backward()
        terms.append(twin_grads(twin))
    assert ours.keys() == terms[0].keys()
    for key, grad in ours.items():
        each = torch.stack([term[key] for term in terms])
        # Like replies with opposite advantages cancel, and their rounding errors do not.
        size = max(each.sum(0).norm(), each.norm())
        assert size > 0 or (step == 0 and "lora_A" in key)  # B starts at zero
        assert (grad - each.sum(0)).norm() <= gradient_limit * size, key


def test_every_launch_compiles_and_fits(run):
    """Hopper has tiles of its own, and the other cards share theirs."""
    archs = tuple(card.arch for card in CARDS.values() if (card.arch == 90) == (device.card.arch == 90))
    reports = compile_ahead([replace(launch, archs=archs) for launch in run.launches])
    assert any("BLOCK_M" in report.launch.constexprs for report in reports)
    assert [report for report in reports if not report.fits] == []
    if run.dtype == "bfloat16":  # fp32 is for checking, and need not be fast
        assert [report for report in reports if report.spills > SPILL_LIMIT] == []
