"""Count the trips to global memory that a warp makes one after another, from a compiled kernel's machine code.

A warp issues its instructions in order, and stalls at the first one that needs a loaded value. So loads overlap only if
all are issued before any is used.
"""

import re
import subprocess
from collections import Counter

import triton

REGISTER = re.compile(r"\bR(\d+)(\.64)?")


def disassemble(cubin):
    """The instructions by address."""
    listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin], text=True)
    labels = {name: f"0x{at}" for name, at in re.findall(r"(\.L_x_\d+):\s+(?:\S+:\s+)*/\*(\w+)\*/", listing)}
    listing = re.sub(r"`\((\.L_x_\d+)\)", lambda match: labels[match[1]], listing)
    return {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", listing)}


def executed(code, turns):
    """The (opcode, operands) of a walk that skips no branch's body, and goes through each loop `turns` times."""
    addresses, jumps, place = list(code), Counter(), 0
    while place < len(addresses):
        at = addresses[place]
        opcode, _, operands = re.sub(r"^@\S+\s+", "", code[at]).partition(" ")
        yield opcode, operands
        place += 1
        if opcode.startswith("BRA") and (target := int(operands.split()[-1], 16)) < at:
            jumps[at] += 1
            if jumps[at] < turns:
                place = addresses.index(target)


def round_trips(code, turns=1):
    waited = trips = 0
    arrives = {}  # for each register that is being loaded, the trip that brings it
    for opcode, operands in executed(code, turns):
        words = 4 if ".128" in opcode else 2 if ".64" in opcode else 1
        named = [range(int(first), int(first) + (2 if pair else 1)) for first, pair in REGISTER.findall(operands)]
        loads = opcode.startswith("LDG.")
        if loads:
            first = named.pop(0).start
        elif opcode.startswith("ST") and named:
            named[-1] = range(named[-1].start, named[-1].start + words)
        waited = max([waited, *(arrives.pop(register, 0) for registers in named for register in registers)])
        if loads:
            trips = waited + 1
            arrives |= dict.fromkeys(range(first, first + words), trips)
    return trips
