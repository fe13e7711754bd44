"""The totals of an update, from which the trainer takes its metrics and its checks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Sums:
    """Totals that add with `+`, over micro-batches, ranks or updates. `Sums()` is zero."""

    loss: float = 0.0  # of the update's examples and its terms, before the division by `normaliser`
    normaliser: float = 0.0
    examples: int = 0  # the update's own examples that were trained on
    dropped: int = 0  # its own examples that were skipped, for having no advantage or no weight
    advantaged: int = 0  # examples of either kind that teach more than the KL term does
    tokens: int = 0  # reply tokens of the update's own examples
    unpacked_tokens: int = 0  # tokens of all conversations, each counted in full
    live_tokens: int = 0  # the part of those that ran through the decoder, after prefix sharing
    gap: float = 0.0  # Σ |sampler's log-prob − learner's log-prob|, under the same weights
    scaled_gap: float = 0.0  # the same, with each token's gap multiplied by min(temperature, 1)
    gap_tokens: float = 0.0  # the tokens that were compared
    term_losses: dict[str, float] = field(default_factory=dict)  # each `Term`'s part of `loss`, by its name
    totals: dict[str, float] = field(default_factory=dict)  # of each metric that is logged as a mean, such as entropy
    counts: dict[str, float] = field(default_factory=dict)  # how many values each of those totals holds

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(**{name: _add(value, getattr(other, name)) for name, value in vars(self).items()})

    @property
    def has_gradient(self) -> bool:
        """Whether any example was trained on, the update's own or a term's."""
        return bool(self.examples or self.term_losses)

    def metrics(self) -> dict[str, float]:
        """The update's fields in metrics.jsonl, under TRL's names. A mean of no values is left out."""
        fractions = {
            "loss": (self.loss, self.normaliser),
            **{name: (total, self.counts[name]) for name, total in self.totals.items()},
            "sampling/sampling_logp_difference/mean": (self.gap, self.gap_tokens),
            "dropped_ratio": (self.dropped, self.dropped + self.examples),
            **{f"{name}/loss": (loss, self.normaliser) for name, loss in self.term_losses.items()},
        }
        return {name: part / whole for name, (part, whole) in fractions.items() if whole}


@dataclass(frozen=True)
class QueuedSums:
    """A micro-batch's sums, some of which are scalars that the device may still be computing."""

    known: Sums
    fields: dict[str, Tensor]  # fields of `Sums`
    totals: dict[str, Tensor]
    term: str | None  # the name of the `Term` that the micro-batch belongs to


def read_sums(queued: Sequence[QueuedSums]) -> Sums:
    """Add up the micro-batches' sums. The host waits for the device only here, so until then it can work ahead."""
    scalars = [scalar for part in queued for scalar in (*part.fields.values(), *part.totals.values())]
    numbers, total = iter(torch.stack(scalars).tolist() if scalars else ()), Sums()
    for part in queued:
        fields = {name: next(numbers) for name in part.fields}
        totals = {name: next(numbers) for name in part.totals}
        term_losses = {part.term: fields["loss"]} if part.term else {}
        total += part.known + Sums(**fields, totals=totals, term_losses=term_losses)
    return total


def _add(a: Any, b: Any) -> Any:
    return {name: a.get(name, 0) + b.get(name, 0) for name in a | b} if isinstance(a, dict) else a + b
