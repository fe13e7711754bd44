"""Stores tiny runs and exports as this version writes them, with what they must still mean when they are opened.

Run `python -m tests.runs.formats.make COMMIT` once for each release. An archive that exists is never made again.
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
from binac_fast.cli import main
from binac_fast.runs.state import FORMAT
from binac_fast.trainer import loop
from tests.tiny import load_base, save_model

REWARD = "def score(completions, **_):\n    return [sum(map(ord, str(text))) % 2 for text in completions]\n"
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
    "tutor": {"method": "grpo", "data": "tutor.jsonl"},
    "customers": {"method": "grpo", "data": "customers.jsonl"},
}
EXPORTS = {"binac": [], "grpo": [], "tutor": ["--no-merge"]}
SYSTEM_TURNS = {"rows": None, "tutor": "Be a tutor.", "customers": "Customer {}: card 4111."}
QUESTION = "What is 77?"


def resume(run, steps, **settings):
    """The resumed run, and what the trainer held before its first step: a sum for each tensor, by name."""
    held, run_step = {}, loop.run_step

    def sums(adapter, flat):
        adapter.grad.copy_(flat)  # only the adapter can tell which part of a flat tensor is which
        return [tensor.abs().sum().item() for _, tensor in sorted(adapter.tensors(grad=True).items())]

    def noting(assembly, optimizers, ahead, progress, *rest):
        if not held:
            held["method"] = json.loads(json.dumps(assembly.method.state()))
            held["progress"] = [progress.step, progress.drawn, progress.generated_tokens, dict(progress.updates)]
            held["sums"] = {name: sums(adapter, adapter.weights) for name, adapter in assembly.engine.adapters.items()}
            for name, optimizer in optimizers.items():
                held["sums"][f"{name}.step"] = [optimizer.state["step"].item()]
                for key in ("exp_avg", "exp_avg_sq"):
                    held["sums"][f"{name}.{key}"] = sums(optimizer.adapter, optimizer.state[key])
        return run_step(assembly, optimizers, ahead, progress, *rest)

    with patch.object(loop, "run_step", noting):
        given = {"steps": steps, "trust_run": True, "device": "cpu", "quiet": True} | settings
        return binac_fast.train(out=run, resume=True, **given), held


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


def row(n, system):
    question = f"What is {n}?"
    if system is None:
        return {"prompt": question}
    return {"prompt": [{"role": "system", "content": system.format(n)}, {"role": "user", "content": question}]}


def solved(path, **settings):
    (turns,) = binac_fast.load(path, device="cpu", **settings).solve([QUESTION])
    return [[turn["messages"], turn["reply"]] for turn in turns]


def store(archive):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_model("model", "qwen2", head_dim=8, **sizes)
    Path("reward.py").write_text(REWARD)
    for name, system in SYSTEM_TURNS.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row(n, system)) + "\n" for n in range(20)))
    for name, settings in RUNS.items():
        run = binac_fast.train(out=name, **COMMON | {"method": name, "dtype": "float32"} | settings).path
        for leftover in sorted((run / "checkpoints").iterdir())[:-1]:
            shutil.rmtree(leftover)
        for leftover in ("report.html", ".lock"):
            (run / leftover).unlink(missing_ok=True)
        (run / "expected.json").write_text(json.dumps(expected(run) | {"solved": solved(run)}))
        if name in EXPORTS:
            assert main(["export", name, "--output", f"exports/{name}", *EXPORTS[name]]) == 0
        for path in run.rglob("*.json"):  # relative paths let it open wherever it is unpacked
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    with tarfile.open(archive, "x:xz") as tar:
        for path in sorted(Path().iterdir()):
            tar.add(path, filter=lambda info: info.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False))


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name(f"{FORMAT}-{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        store(target)
