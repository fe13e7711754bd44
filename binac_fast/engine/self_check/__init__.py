"""Start-up on a GPU: take each op's best variant that works on this card, and then check the whole model on them."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from binac_fast.engine.ranks import World
from binac_fast.engine.self_check import timing
from binac_fast.engine.self_check.check import Check
from binac_fast.engine.self_check.inputs import Workload
from binac_fast.engine.self_check.model import compare_model
from binac_fast.engine.self_check.record import Record
from binac_fast.engine.self_check.variants import VARIANTS, Choice, choose_variant, first_that_agrees
from binac_fast.errors import UserError
from binac_fast.model.chat import ChatFormat, Context
from binac_fast.model.decoder import Decoder
from binac_fast.model.lora import Scope
from binac_fast.model.runtime import Runtime

__all__ = ["Kernels", "Workload", "checked_decoder", "example_contexts"]

QUESTIONS = ("Tell me a short story about a lighthouse.", "Tell me something surprising about the number 17.")


@dataclass(frozen=True)
class Kernels:
    """What start-up chose."""

    ops: dict[str, Choice]
    model: Choice
    record: Record

    def __str__(self) -> str:
        """One line, which names the first fault of whatever fell back."""

        def fallback(name: str, choice: Choice) -> str:
            return f"{name} on {choice.taken} ({next(iter(choice.rejected.values())).summary})"

        if self.model.rejected:
            return f"Kernels: {fallback('the model', self.model)}; `binac doctor` has the details"
        fallen = [fallback(op, choice) for op, choice in self.ops.items() if choice.rejected]
        if not fallen:
            kind = "plain torch" if self.ops["head"].taken == "torch" else "Triton, checked on this card"
            return f"Kernels: {kind}; decoding in CUDA graphs"
        rest = ["the rest on Triton"] * (len(fallen) < len(self.ops))
        return f"Kernels: {'; '.join(fallen + rest)}; decoding in CUDA graphs; `binac doctor` has the details"


def example_contexts(chat: ChatFormat) -> list[Context]:
    return [chat.encode([{"role": "user", "content": question}]) for question in QUESTIONS]


def checked_decoder(
    load: Callable[[Runtime], Decoder],
    work: Workload,
    runtime: Runtime,
    contexts: Sequence[Context],
    scopes: Sequence[Scope],
    world: World,
    *,
    earlier: Path | None = None,
    timed: bool = True,
) -> tuple[Decoder, Kernels]:
    """The ops are tried before `load` takes the memory. `earlier` is the record of a run that is being resumed.

    Only the first rank times anything, and without `timed` the tables hold.
    """
    timed = timed and runtime.device.type == "cuda"
    record = world.by_leader(lambda: _with_tiles(Record.find(work, runtime, earlier), work, runtime, timed))
    ops = {op: choose_variant(op, work, runtime, record, world) for op in VARIANTS}
    _free_memory(runtime)
    if runtime.device.type == "cuda":  # a CPU's kernels come as a whole
        runtime = replace(runtime, variants={op: choice.taken for op, choice in ops.items()})
    decoder = load(runtime)
    decoder.slots.reserve(work.rank, work.slots)
    decoder, model = _agreeing_model(decoder, contexts, scopes, record, world)
    _free_memory(runtime)
    if timed and record.cheap_rows is None:
        record = world.by_leader(lambda: _with_cheap_rows(Kernels(ops, model, record), decoder))
    if record.cheap_rows:
        decoder = decoder.on(replace(decoder.runtime, cheap_rows=record.cheap_rows))
    return decoder, Kernels(ops, model, record)


def _agreeing_model(
    decoder: Decoder, contexts: Sequence[Context], scopes: Sequence[Scope], record: Record, world: World
) -> tuple[Decoder, Choice]:
    """Ops that agree one by one may still fail together, or in a CUDA graph."""
    plain = decoder.plain()
    plain.slots.reserve(decoder.slots.rank, decoder.slots.count)  # on a CPU it has weights of its own
    forms = ({} if decoder.runtime.backend == "torch" else {"the chosen variants": decoder}) | {"plain torch": plain}
    if decoder.runtime.device.type == "cuda":
        eager = {f"{name}, without CUDA graphs": d.on(replace(d.runtime, graphs=False)) for name, d in forms.items()}
        forms |= eager

    def checks(form: str) -> list[Check]:
        with record.trying("the model", form):
            return [check for scope in scopes for check in compare_model(forms[form], plain, contexts, scope)]

    choice = first_that_agrees(forms, checks, world)
    if choice.taken not in forms:
        faults = [f"on {form}: {fault.summary}" for form, fault in choice.rejected.items()]
        raise UserError(f"the model fails its check here on any kernels ({'; '.join(faults)}); try --dtype float32")
    return forms[choice.taken], choice


def _with_tiles(record: Record, work: Workload, runtime: Runtime, timed: bool) -> Record:
    """If no timing succeeded, as without a C compiler, the next start tries again."""
    if timed and not record.tiles and runtime.backend != "torch":
        record.tiles = timing.fastest_tiles(work, runtime, record)
        record.save()
    return record


def _with_cheap_rows(kernels: Kernels, decoder: Decoder) -> Record:
    """A fallback's costs hold for this run, and are not cached: the next start may need none."""
    record = kernels.record
    if decoder.runtime.graphs:
        with suppress(RuntimeError), record.trying("the model", kernels.model.taken):  # the default then holds
            record.cheap_rows = timing.cheap_rows(decoder)
            if not any(choice.rejected for choice in (*kernels.ops.values(), kernels.model)):
                record.save()
    record.cheap_rows = record.cheap_rows or decoder.runtime.cheap_rows
    return record


def _free_memory(runtime: Runtime) -> None:
    """The checks' tensors must neither fragment the run's memory nor count in its peak."""
    if runtime.device.type == "cuda":
        gc.collect()  # their graphs too: one that died later would free the cuBLAS workspace of a stream in use
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
