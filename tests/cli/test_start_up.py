"""What the commands leave unloaded."""

import subprocess
import sys

import pytest

from tests.commands import ROOT, as_flags, small

SLOW = ["transformers.trainer_callback", "peft"]


def in_a_new_process(script):
    return subprocess.run(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT
    ).stdout


def test_train_and_solve_start_without_the_slow_imports(tiny_model, tmp_path):
    pytest.importorskip("transformers", "5.27")  # older releases import more by themselves
    flags = as_flags(small(tiny_model("llama"), tmp_path, steps=1, eval_size=0))
    script = f"""
import sys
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
print(seen[solving - 1], seen[solving], file=out)
"""
    assert in_a_new_process(script) == "[] []\n"
