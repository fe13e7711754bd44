"""The passes that the ledger counts, timed beside its estimates for this device's measured rates."""

from collections.abc import Callable

import numpy as np

from bench.ledger.counts import Counts, Rates
from bench.ledger.ledger import count_ours
from bench.ledger.passes import Call, Passes, Sizes
from bench.machine import bandwidth, gemm_rate
from bench.sheet import OURS, Sheet
from bench.timing import Stopwatch, in_new_process
from binac_fast.engine.decode import ROUND
from binac_fast.model.loading import Pretrained
from binac_fast.model.runtime import Runtime


def measure(sheet: Sheet, model: str) -> None:
    work, files = sheet.work, Pretrained(model)
    sizes, rates = Sizes(work.trees), Rates(gemm_rate(sheet), bandwidth(sheet))
    counts = in_new_process(_count, model, sizes)  # counting replaces parts of torch and Triton
    passes = Passes(files.decoder(Runtime.on(work.device, dtype=work.precision)), sizes)

    def decode_round() -> Call:
        batch = passes.decode(sizes.decode_rows, graph=work.cuda)
        return lambda: (batch.start(np.full((sizes.decode_rows, ROUND), 0.5, np.float32), ()), batch.results())

    def time(name: str, prepare: Callable[[], Call], passes_a_call: int = 1) -> None:
        ready: list[Call] = []
        watch = Stopwatch(work, lambda: ready[-1](), lambda: (ready.clear(), ready.append(prepare()))).start().repeat()
        seconds = sheet.enter(f"{OURS}, {name}", watch.seconds / passes_a_call).value
        sheet.line(f"ledger.{name}", seconds, sheet.enter(f"estimate, {name}", counts[name].estimate(rates)))

    time("decode", decode_round, ROUND)
    time("prefill", passes.prefill)
    time("update", passes.update)


def _count(model: str, sizes: Sizes) -> dict[str, Counts]:
    files = Pretrained(model)
    return count_ours(files.config, files.spec, sizes)
