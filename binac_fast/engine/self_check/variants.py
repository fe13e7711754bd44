"""Each op's variants, from the fastest to the safest, and the choice of the first that runs and agrees with torch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from traceback import format_exception_only

import torch

from binac_fast.engine.ranks import World
from binac_fast.engine.self_check.check import Check
from binac_fast.engine.self_check.inputs import Workload
from binac_fast.engine.self_check.ops import compare_op
from binac_fast.engine.self_check.record import Record
from binac_fast.engine.self_check.timing import KERNELS
from binac_fast.errors import UserError
from binac_fast.model.runtime import Runtime
from binac_kernels.attention.tiles import backend_with
from binac_kernels.backend import Backend

# Before these come the tiles that the card chose, and after them plain torch, which is what they are compared with.
# An op without a cautious variant has no pipelined loop to begin with.
VARIANTS = {
    "linear": ("triton", "cautious"),
    "add_norm": ("triton",),
    "qkv": ("triton",),
    "gate": ("triton",),
    "tree_attention": ("triton", "cautious", "flash-attn", "varlen"),
    "decode_attention": ("triton", "cautious"),
    "head": ("triton",),
    "sample": ("triton",),
}
LEAST_TOKENS = 139


@dataclass(frozen=True)
class Fault:
    """Why a variant was not taken."""

    summary: str
    details: str = ""


@dataclass
class Choice:
    taken: str = "torch"
    closest: Check | None = None  # the taken variant's check that came nearest to its limit
    rejected: dict[str, Fault] = field(default_factory=dict)


def variants_of(op: str, runtime: Runtime, tiles: Mapping[str, int]) -> list[Backend]:
    if runtime.backend == "torch":
        return []
    if runtime.device.type == "cpu" and runtime.backend == "auto":
        return ["auto"]
    tuned = backend_with({kernel: number for kernel, number in tiles.items() if KERNELS.get(kernel) == op})
    return [name for name in dict.fromkeys([tuned, *VARIANTS[op]]) if name != "flash-attn" or find_spec("flash_attn")]


def choose_variant(op: str, work: Workload, runtime: Runtime, record: Record, world: World) -> Choice:
    def checks(variant: str, work: Workload = work) -> list[Check]:
        try:
            with record.trying(op, variant):
                return list(compare_op(op, variant, work, runtime))
        except torch.OutOfMemoryError:  # which says nothing about the kernel
            if work.tokens <= LEAST_TOKENS:
                raise
        return checks(variant, replace(work, tokens=max(work.tokens // 2, LEAST_TOKENS)))

    return first_that_agrees(variants_of(op, runtime, record.tiles), checks, world)


def first_that_agrees(variants: Iterable[str], checks: Callable[[str], list[Check]], world: World) -> Choice:
    """Choose the first variant that passes its checks on every rank, so that all ranks take the same one."""
    choice = Choice()
    for variant in variants:
        closest, fault = None, None
        try:
            closest = max(checks(variant), key=lambda check: check.share, default=None)
            fault = Fault(str(closest)) if closest and not closest.passed else None
        except UserError:
            raise
        except torch.OutOfMemoryError:
            raise UserError("too little of the GPU's memory is free to check the kernels") from None
        except Exception as error:  # Triton raises many kinds: no C compiler, too little shared memory, a failed launch
            causes = _causes(error)
            fault = Fault(causes.splitlines()[-1].strip(), causes)
        if not (fault := next(filter(None, world.gather(fault)), None)):
            return replace(choice, taken=variant, closest=closest)
        choice.rejected[variant] = fault
    return choice


def _causes(error: BaseException) -> str:
    """Return the error with all its causes, since a compile error gives its reason at the end of the last one."""
    text = "".join(format_exception_only(error)).strip()
    return text if error.__cause__ is None else f"{text}\n{_causes(error.__cause__)}"
