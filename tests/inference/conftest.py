import functools
import json

import pytest
from safetensors.torch import load_file, save_file

import binac_fast
from tests.commands import small
from tests.inference.oracle import SYSTEM, noise


@pytest.fixture(scope="session")
def trained(tiny_model, tmp_path_factory):
    """A run's folder, on prompts with a system turn. Its adapters are far from the base model and from each other."""

    @functools.cache
    def run(method="binac", scope="reply", family="llama", **settings):
        folder = tmp_path_factory.mktemp("trained")
        if "task" not in settings and "data" not in settings:
            rows = [{"prompt": [SYSTEM, {"role": "user", "content": f"Question {n}?"}]} for n in range(12)]
            (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            settings["data"] = folder / "rows.jsonl"
        given = small(tiny_model(family), folder / "tuned", steps=0, eval_size=1, method=method, adapter_scope=scope)
        path = binac_fast.train(
            quiet=True, **given | {"reward": given["reward"] * ("task" not in settings)} | settings
        ).path
        for seed, file in enumerate(sorted(path.glob("adapters/*/*.safetensors"))):
            save_file({name: t + noise(t, seed) * ("lora_B" in name) for name, t in load_file(file).items()}, file)
        return path

    return run
