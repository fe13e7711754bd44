"""Note a launcher's launches without running them, for `compile_ahead`."""

from sim.aot import REGISTER_LIMIT, SHARED_LIMIT, SPILL_LIMIT, compile_ahead
from sim.launches import describe

__all__ = ["ARCHS", "REGISTER_LIMIT", "SHARED_LIMIT", "SPILL_LIMIT", "Recorder", "compile_ahead"]
ARCHS = (80, 89, 90)


class Recorder:
    """Stands in for a kernel, and notes each (Launch, grid) as Triton would specialise it."""

    def __init__(self, kernel, records, archs=ARCHS):
        self.kernel, self.records, self.archs = kernel, records, archs

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.records.append((describe(self.kernel, args, kwargs, self.archs), grid))
