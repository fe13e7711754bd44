"""Which problems a run has trained on. Other data, or data that has changed, may offer them for evaluation."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from binac_fast.errors import UserError
from binac_fast.runs.start import Start
from binac_fast.runs.stored import run_of
from binac_fast.tasks import Task, is_multi_turn, unseen


def without_seen(task: Task, start: Start) -> Task:
    """A game's problems, and those of a generated task, may share one prompt, and so cannot be told apart."""
    config = start.config
    if not (start.path and (config.data or config.eval_data)) or is_multi_turn(config.task):
        return task
    samples = logged_samples(start.path, start.checkpoint.state.progress.step if start.checkpoint else None)
    test = unseen(task.test, (sample["messages"] for sample in samples if sample["split"] == "train"))
    if not (count := len(task.test) - len(test)):
        return task
    if not test:
        raise UserError("the run has trained on every problem that it would be evaluated on; give other --eval-data")
    return replace(task, test=test, dropped={**task.dropped, "that the run has trained on": count})


def logged_samples(path: Path, last_step: int | None = None) -> Iterator[dict[str, Any]]:
    with suppress(OSError), (run_of(path) / "samples.jsonl").open("rb") as lines:  # an export has no log
        for line in lines:
            with suppress(ValueError):  # it may be cut short
                if (sample := json.loads(line)) and (last_step is None or sample["step"] <= last_step):
                    yield sample
