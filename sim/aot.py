"""Compile Triton launches for real GPUs on a machine that has none, and report what the compiler made of them."""

import importlib
import json
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sim.cards import CARDS
from sim.launches import Launch

SHARED_LIMIT = {card.arch: card.shared for card in CARDS.values()}
# Bytes of stack a thread. A few values are parked round a loop; an accumulator that spilled would take 256 or more.
SPILL_LIMIT = 128
REGISTER_LIMIT = 65536  # a block


@dataclass(frozen=True)
class Report:
    launch: Launch
    arch: int
    shared: int  # bytes a block
    wgmma: bool
    threads: int  # a block
    registers: int  # a thread
    spills: int  # bytes of stack a thread
    cubin: str  # the machine code's file, in Triton's cache

    @property
    def fits(self) -> bool:
        return self.shared <= SHARED_LIMIT[self.arch] and self.threads * self.registers <= REGISTER_LIMIT


def compile_ahead(launches: Sequence[Launch]) -> list[Report]:
    """One Report for each launch and each of its archs, in order."""
    # A kernel defined under the interpreter cannot be compiled, hence another process.
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    jobs = [(launch, arch) for launch in launches for arch in launch.archs]
    command, root = [sys.executable, "-m", __name__], Path(__file__).parent.parent
    done = subprocess.run(command, input=pickle.dumps(jobs), cwd=root, env=env, capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    results = json.loads(done.stdout.splitlines()[-1])
    return [Report(*job, *result) for job, result in zip(jobs, results, strict=True)]


def _compile(launch: Launch, arch: int) -> tuple[int, bool, int, int, int, str]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend

    kernel, target = getattr(importlib.import_module(launch.module), launch.kernel), GPUTarget("cuda", arch, 32)
    entries = launch.signature | {name: ("constexpr", value) for name, value in launch.constexprs.items()}
    specialisation = [entries[name] for name in kernel.arg_names]
    values = {name: entries[name][1] for name in kernel.arg_names}
    options, *source = kernel._pack_args(make_backend(target), launch.options, values, specialisation, launch.options)
    compiled = triton.compile(ASTSource(kernel, *source), target=target, options=vars(options))
    cubin = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    threads = 32 * compiled.metadata.num_warps
    return compiled.metadata.shared, "wgmma" in compiled.asm["ptx"], threads, registers, stack, cubin


if __name__ == "__main__":
    print(json.dumps([_compile(*job) for job in pickle.load(sys.stdin.buffer)]))
