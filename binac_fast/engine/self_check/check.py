"""The result of one comparison."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    limit: float

    def __str__(self) -> str:
        return f"{self.name}: {self.value:.2g}, limit {self.limit:.2g}"

    @property
    def share(self) -> float:
        """The value as a share of the limit. A NaN counts as infinite."""
        if self.value == 0:
            return 0.0
        return self.value / self.limit if self.limit > 0 and math.isfinite(self.value) else math.inf

    @property
    def passed(self) -> bool:
        return self.value <= self.limit
