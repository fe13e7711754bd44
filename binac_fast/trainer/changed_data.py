"""Resuming a run whose data was edited, or is now read in another way."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from binac_fast.errors import UserError
from binac_fast.runs.folder import read_log
from binac_fast.runs.seen import logged_samples, without_seen
from binac_fast.runs.start import Start
from binac_fast.tasks import Task, fingerprint

MOST_SAMPLES = 1000  # of the log, in which a prompt that has changed is looked for


def resumed_task(start: Start, task: Task) -> tuple[Task, str]:
    """The problems to go on with, and in words how they differ from the checkpoint's. Empty words if they do not."""
    if start.checkpoint is None or start.path is None:
        return task, ""
    state = start.checkpoint.state
    if state.data == fingerprint([*task.train, *task.test]):
        return task, ""
    accepted = start.config.accept_changed_data
    try:  # the split may have moved, now or at an earlier resume
        task = without_seen(task, start)
    except UserError:
        if accepted:
            raise
    if state.data == fingerprint([*task.train, *task.test]):
        return task, ""
    differences = [*_sizes(start.path, state.origin.sizes, task), *islice(_lost_prompts(start.path, task), 1)]
    change = "; ".join(differences) or "an answer, another column, the order or a prompt that is not yet logged differs"
    if not accepted:
        raise UserError(
            f"cannot resume: the problems are not those that the run was saved with ({change}). "
            "To go on with these, and with the run's weights and optimiser, give --accept-changed-data"
        )
    progress = state.progress
    progress.edited, progress.data_changed_at = [*progress.edited, "data"], progress.step
    if progress.best_step is not None:  # its score is on other problems
        progress.kept_step, progress.best_step = progress.best_step, None
    return task, change


def _sizes(run: Path, stored: dict[str, int], task: Task) -> Iterator[str]:
    """Earlier versions stored no sizes, but logged the evaluation's."""
    evaluations = read_log(run, "eval")
    sizes = stored or ({"evaluation": evaluations[-1]["problems"]} if evaluations else {})
    for split, now in (("training", len(task.train)), ("evaluation", len(task.test))):
        if sizes.get(split, now) != now:
            yield f"{sizes[split]:,} {split} problems have become {now:,}"


def _lost_prompts(run: Path, task: Task) -> Iterator[str]:
    """A method may add words of its own to a prompt, so a problem need only be part of what was logged."""
    prompts = [[turn["content"] or "" for turn in problem.messages] for problem in (*task.train, *task.test)]
    samples = [sample for sample in islice(logged_samples(run), MOST_SAMPLES) if sample["role"] == "attempt"]
    texts = dict.fromkeys("\n".join(turn["content"] or "" for turn in sample["messages"]) for sample in samples)
    for text in texts:
        if not any(all(part in text for part in parts) for parts in prompts):
            yield f"no problem now has the logged prompt {text!r:.200}"
