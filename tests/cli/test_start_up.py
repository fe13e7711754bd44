"""What the commands leave unloaded, and that it is whole when it is needed after all."""

import subprocess
import sys

import pytest

from tests.commands import ROOT, as_flags, small

SLOW = ["sympy", "torch._dynamo", "transformers.activations", "transformers.trainer_callback", "peft"]


def in_a_new_process(script):
    return subprocess.run(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT
    ).stdout


def test_train_and_solve_start_without_the_slow_imports(tiny_model, tmp_path):
    pytest.importorskip("transformers", "5.27")  # in 5.17 its tokenizers or configs import torch's compiler
    flags = as_flags(small(tiny_model("llama"), tmp_path, steps=1, eval_size=0))
    script = f"""
import gc, sys
from binac_fast.cli import main

class Watch:
    def write(self, text):
        seen.append([name for name in {SLOW} if name in sys.modules])
    def flush(self):
        pass

seen, out, sys.stdout = [], sys.stdout, Watch()
assert main({["solve", "What is 7?", "--model", str(tiny_model("llama")), "--max-new-tokens", "2"]}) == 0
solving = len(seen)
assert main({["train", *flags]}) == 0
print(seen[solving - 1], seen[solving], gc.isenabled(), file=out)
"""
    assert in_a_new_process(script) == "[] [] True\n"


def test_transformers_is_whole_after_a_llama_config_was_read(tiny_model):
    script = f"""
from binac_fast.model.loading import Pretrained
Pretrained({str(tiny_model("llama"))!r})
from transformers.utils import type_validators
names = dict(type_validators.ACT2FN).keys()
from transformers import AutoModelForCausalLM, activations
model = AutoModelForCausalLM.from_pretrained({str(tiny_model("llama"))!r})
print(names == activations.ACT2FN.keys(), type(model.model.layers[0].mlp.act_fn) is type(activations.ACT2FN["silu"]))
"""
    assert in_a_new_process(script) == "True True\n"
