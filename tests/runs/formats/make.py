"""Stores a tiny run of each method in the present format, with what it must still mean when it is opened.

Run `python -m tests.runs.formats.make` once for each new format, and with a method's name for one that came later. An
archive that exists is never made again.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import torch

import binac_fast
from binac_fast.runs.state import FORMAT
from binac_fast.trainer import loop
from tests.tiny import load_base, save_model

REWARD = "def score(completions, **_):\n    return [sum(map(ord, text)) % 2 for text in completions]\n"
COMMON = {
    **{"model": "model", "data": "rows.jsonl", "reward": ["reward.py:score"], "device": "cpu", "quiet": True},
    **{"steps": 2, "problems": 2, "group_size": 2, "eval_size": 2, "max_new_tokens": 3, "max_feedback_tokens": 3},
    **{"lr": 0.05, "lora_rank": 1, "lora_alpha": 3, "keep_checkpoints": 1},
}
RUNS = {
    "binac": {"lora_rank": 2},
    "grpo": {},
    "sdpo": {"dynamic_sampling": True, "max_staleness": 1},
    "golf": {},
    "fcp": {"offline_steps": 1},
    "nlac": {"replay_batch": 2},
}


def resume(run, steps):
    """The resumed run, and what the trainer held before its first step: a sum for each tensor, by name."""
    held, run_step = {}, loop.run_step

    def sums(adapter, flat):
        adapter.grad.copy_(flat)  # only the adapter can tell which part of a flat tensor is which
        return [tensor.abs().sum().item() for _, tensor in sorted(adapter.tensors(grad=True).items())]

    def noting(assembly, optimizers, ahead, progress):
        if not held:
            held["method"] = json.loads(json.dumps(assembly.method.state()))
            held["progress"] = [progress.step, progress.drawn, progress.generated_tokens, dict(progress.updates)]
            held["sums"] = {name: sums(adapter, adapter.weights) for name, adapter in assembly.engine.adapters.items()}
            for name, optimizer in optimizers.items():
                held["sums"][f"{name}.step"] = [optimizer.state["step"].item()]
                for key in ("exp_avg", "exp_avg_sq"):
                    held["sums"][f"{name}.{key}"] = sums(optimizer.adapter, optimizer.state[key])
        return run_step(assembly, optimizers, ahead, progress)

    with patch.object(loop, "run_step", noting):
        return binac_fast.train(out=run, resume=True, steps=steps, trust_run=True, device="cpu", quiet=True), held


@torch.no_grad()
def logits(model, ids):
    """Every eighth of the next token's."""
    return model(input_ids=torch.tensor([ids])).logits[0, -1, ::8].tolist()


def expected(run):
    def short(values):
        return [float(f"{value:.6g}") for value in values]

    held = resume(shutil.copytree(run, f"{run}-resumed"), steps=3)[1]
    shutil.rmtree(f"{run}-resumed")
    held["sums"] = {name: short(values) for name, values in held["sums"].items()}
    adapters = {}
    for folder in (run / "adapters").iterdir():
        model = binac_fast.load_peft(load_base("model"), folder)
        ids = [*range(20, 30), *(model.peft_config["default"].alora_invocation_tokens or ()), 40, 41]
        adapters[folder.name] = {"ids": ids, "logits": short(logits(model, ids))}
    return {"held": held, "adapters": adapters}


def store(archive, methods):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_model("model", "qwen2", head_dim=8, **sizes)
    Path("reward.py").write_text(REWARD)
    Path("rows.jsonl").write_text("".join(json.dumps({"prompt": f"What is {n}?"}) + "\n" for n in range(20)))
    for method in methods:
        run = binac_fast.train(method=method, out=method, **COMMON | RUNS[method]).path
        for leftover in sorted((run / "checkpoints").iterdir())[:-1]:
            shutil.rmtree(leftover)
        for name in ("report.html", ".lock"):
            (run / name).unlink(missing_ok=True)
        (run / "expected.json").write_text(json.dumps(expected(run)))
        for path in run.rglob("*.json"):  # relative paths let it open wherever it is unpacked
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    with tarfile.open(archive, "x:xz") as tar:
        for name in ("model", "reward.py", "rows.jsonl", *methods):
            tar.add(name, filter=lambda info: info.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False))


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name("-".join([str(FORMAT), *sys.argv[1:]]) + ".tar.xz")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        store(target, sys.argv[1:] or RUNS)
