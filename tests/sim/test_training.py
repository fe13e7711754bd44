"""Bi-NAC on a tiny Gemma through the CUDA path: two steps, an evaluation and a resumed third, against transformers +
PEFT in fp32 on the adapters that the run exported. Then every kernel that it launched is compiled."""

import random
import time
from dataclasses import dataclass, replace
from itertools import product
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

BRIEF = {"critique_template": "Hm?", "revision_template": "{feedback}", "revisions": 1}
SIZES = {"problems": 1, "eval_size": 1, "max_new_tokens": 3, "max_feedback_tokens": 2, "cache_tokens": 4096}
# Query heads, and settings. As in gemma-2b, which has 8, they are 256 wide and share one KV head.
FORMS = {
    "short": (2, BRIEF | {"draft_tokens": 1}),
    "scope_all": (2, BRIEF | {"draft_tokens": 0, "adapter_scope": "all"}),
    "stale": (2, BRIEF | {"draft_tokens": 2, "max_staleness": 1, "dtype": "float32"}),
    "full": (8, {"draft_tokens": 0}),
}
STEPS = 3
LOGP_LIMITS, GRADIENT_LIMITS = {"bfloat16": 0.01, "float32": 1e-5}, {"bfloat16": 0.05, "float32": 1e-4}  # relative
CHANCE = random.Random(0)


def chance(completions, **_):
    """No two replies get the same reward, so that every update has a gradient. Meanwhile another thread decodes."""
    time.sleep(0.02)
    return [CHANCE.random() for _ in completions]


@dataclass
class Run:
    model: Path
    path: Path
    dtype: str
    staleness: int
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

    def noting(engine, update, *rest):
        sums = backward(engine, update, *rest)
        grads = {name: grad.cpu() for name, grad in engine.adapters[update.adapter].tensors(grad=True).items()}
        backwards[update.adapter].append((update, grads))
        return sums

    settings = small(model, path, lr=0.003, lora_rank=16, save_every=1, keep_checkpoints=STEPS + 1)
    settings |= SIZES | {"task": "numbers", "reward": [f"{__file__}:chance"]}
    dtype, staleness = changes.get("dtype", "bfloat16"), changes.get("max_staleness", 0)
    del settings["device"], settings["dtype"]  # they must be found
    settings |= changes | {"max_staleness": staleness}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "backward", noting)
        patch.setattr(device, "launches", {})
        before = device.counts.copy()
        assert main(["train", *as_flags(settings)]) == 0
        assert main(["train", "--out", str(path), "--resume", "--steps", str(STEPS)]) == 0
        return Run(model, path, dtype, staleness, backwards, device.counts - before, list(device.launches.values()))


def test_it_trained_evaluated_and_resumed_on_kernels_and_graphs(run):
    assert [line["step"] for line in read_log(run.path, "metrics")] == [1, 2, 3]
    assert {line["step"] for line in read_log(run.path, "eval")} >= {2, 3}
    assert load_file(run.checkpoint(STEPS) / "optimizer.safetensors")["actor.step"] == STEPS
    assert run.counts["replays"] > run.counts["captures"] > 0
    types = {kind for launch in run.launches for kind, _ in launch.signature.values()}
    assert ("*bf16" in types) == (run.dtype == "bfloat16")


every_update = pytest.mark.parametrize(("name", "step"), list(product(["actor", "critic"], range(STEPS))))


@every_update
@torch.no_grad()
def test_the_samplers_log_probs_match_transformers_and_peft(run, name, step):
    (update, _), updates_before = run.backwards[name][step], max(step - run.staleness, 0)
    twin, replies = run.twin(name, updates_before), [example.completion for example in update.examples]

    def error():
        return relative_error([x for r in replies for x in r.logp], torch.cat([twin_logp(twin, r) for r in replies]))

    assert (trained := error()) < LOGP_LIMITS[run.dtype]
    if updates_before:  # they were large enough to tell a graph that still read the first weights
        with twin.disable_adapter():
            assert error() > 2 * trained


def twin_loss(twin, example, objective):
    logp, advantage = twin_logp(twin, example.completion), example.advantage(objective)
    ratio = (logp - torch.tensor(example.completion.logp)).exp()
    clipped = ratio.clamp(1 - objective.epsilon, 1 + objective.epsilon_high)
    return -example.weight * torch.minimum(ratio * advantage, clipped * advantage).sum()


@every_update
def test_gradients_match_transformers_and_peft(run, name, step):
    (update, ours), twin, terms = run.backwards[name][step], run.twin(name, step), []
    for example in update.examples:
        twin.zero_grad()
        twin_loss(twin, example, update.objective).backward()
        terms.append(twin_grads(twin))
    assert ours.keys() == terms[0].keys()
    for key, grad in ours.items():
        each = torch.stack([term[key] for term in terms])
        # Like replies with opposite advantages cancel, and their rounding errors do not.
        size = max(each.sum(0).norm(), each.norm())
        assert size > 0 or (step == 0 and "lora_A" in key)  # B starts at zero
        assert (grad - each.sum(0)).norm() <= GRADIENT_LIMITS[run.dtype] * size, key


def test_every_launch_compiles_and_fits(run):
    """Hopper has tiles of its own, and the other cards share theirs."""
    archs = tuple(card.arch for card in CARDS.values() if (card.arch == 90) == (device.card.arch == 90))
    reports = compile_ahead([replace(launch, archs=archs) for launch in run.launches])
    assert any("BLOCK_M" in report.launch.constexprs for report in reports)
    assert [report for report in reports if not report.fits] == []
    if run.dtype == "bfloat16":  # fp32 is for checking, and need not be fast
        assert [report for report in reports if report.spills > SPILL_LIMIT] == []
