"""Resuming or evaluating a run on other problems than those that it was saved with."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from binac_fast.data.order import fingerprint
from binac_fast.data.split import unseen
from binac_fast.errors import UserError
from binac_fast.runs.folder import logged_samples, read_log
from binac_fast.runs.start import Start
from binac_fast.runs.stored import run_of
from binac_fast.tasks import Task, is_multi_turn

MOST_SAMPLES = 1000  # lines of samples.jsonl that are searched for a prompt that has changed


def resumed_task(start: Start, task: Task) -> tuple[Task, str]:
    """Return the task to go on with, and a text on how it differs from the checkpoint's, which is empty if not."""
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


def without_seen(task: Task, start: Start) -> Task:
    """Drop the held-out problems that the run has trained on. Games and generated ones stay, as they share prompts."""
    config = start.config
    if not (start.path and (config.data or config.eval_data)) or is_multi_turn(config.task):
        return task
    last = start.checkpoint.state.progress.step if start.checkpoint else math.inf  # later steps will run again
    samples = logged_samples(run_of(start.path))
    test = unseen(task.test, (s["messages"] for s in samples if s["split"] == "train" and s["step"] <= last))
    if not (count := len(task.test) - len(test)):
        return task
    if not test:
        raise UserError("the run has trained on every problem that it would be evaluated on; give other --eval-data")
    return replace(task, test=test, dropped={**task.dropped, "that the run has trained on": count})


def _sizes(run: Path, stored: dict[str, int], task: Task) -> Iterator[str]:
    """Describe each split whose size has changed. For a run that stored no sizes, the log gives the evaluation's."""
    evaluations = read_log(run, "eval")
    sizes = stored or ({"evaluation": evaluations[-1]["problems"]} if evaluations else {})
    for split, now in (("training", len(task.train)), ("evaluation", len(task.test))):
        if sizes.get(split, now) != now:
            yield f"{sizes[split]:,} {split} problems have become {now:,}"


def _lost_prompts(run: Path, task: Task) -> Iterator[str]:
    """Describe each logged prompt that contains no present problem. A method may have added words around one."""
    prompts = [[turn["content"] or "" for turn in problem.messages] for problem in (*task.train, *task.test)]
    samples = [sample for sample in islice(logged_samples(run), MOST_SAMPLES) if sample["role"] == "attempt"]
    texts = dict.fromkeys("\n".join(turn["content"] or "" for turn in sample["messages"]) for sample in samples)
    for text in texts:
        if not any(all(part in text for part in parts) for parts in prompts):
            yield f"no problem now has the logged prompt {text!r:.200}"
