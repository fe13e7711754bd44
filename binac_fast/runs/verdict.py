"""What the user must know about how far a run has learned. The terminal and the report both say it."""

from collections.abc import Iterable
from typing import NamedTuple

from binac_fast.runs.records import total
from binac_fast.runs.state import Progress

SHORTEST_REAL_RUN = 5  # in steps; a shorter run that learns nothing gets a note, and does not fail


class Verdict(NamedTuple):
    notes: list[str]
    failure: str = ""  # if not empty, why the run counts as failed


def verdict(progress: Progress, patience: int, trained: Iterable[str], has_accuracy: bool) -> Verdict:
    """`trained` names the adapters that have an optimiser."""
    counts, stalled = total([progress.idle_counts]), progress.idle_steps >= patience
    learned = any(progress.updates.values())
    if not stalled and (learned or not progress.step):
        unchanged = [name for name in trained if progress.step and not progress.updates.get(name)]
        reason = "never got a gradient: none of its replies had an advantage, so it is as it started."
        return Verdict([f"The {name} {reason}" for name in unchanged])
    replies = max(counts["replies"], 1)
    if has_accuracy and counts["correct"] == replies and learned:
        steps = progress.idle_steps
        return Verdict([f"Stopped at step {progress.step}: every reply of the last {steps} steps was right."])
    right = f" and {counts['correct'] / replies:.0%} right" if has_accuracy else ""
    message = (
        f"no reply had an advantage in the last {progress.idle_steps} steps, so they taught nothing: "
        f"{counts['cut_off'] / replies:.0%} of the replies were cut off, {counts['unparsed'] / replies:.0%} "
        f"unparsed, {counts['ungraded'] / replies:.0%} without a reward{right}"
    )
    opening = f"Stopped at step {progress.step}" if learned else "Nothing was learned"
    return Verdict([f"{opening}: {message}."], message if stalled or progress.step >= SHORTEST_REAL_RUN else "")
