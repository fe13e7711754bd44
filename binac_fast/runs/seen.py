"""Which problems a run has trained on. If its data has changed since, the share that is held out may include some."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from binac_fast.errors import UserError
from binac_fast.runs.start import Start
from binac_fast.runs.stored import run_of
from binac_fast.tasks import Task, is_multi_turn, wording


def without_seen(task: Task, start: Start) -> Task:
    """The user's own --eval-data stays whole. A game's problems may share one prompt, and so cannot be told apart."""
    config = start.config
    held_out = config.data and (config.eval_split == "validation" or not config.eval_data)
    if not (start.path and held_out) or is_multi_turn(config.task):
        return task
    keys = [wording(problem.messages) for problem in task.test]
    seen = set(keys).intersection(_trained_on(run_of(start.path) / "samples.jsonl"))
    test = [problem for key, problem in zip(keys, task.test, strict=True) if key not in seen]
    if not seen:
        return task
    if not test:
        raise UserError("the run has trained on every problem that is held out of this data; give --eval-data")
    return replace(task, test=test, dropped={**task.dropped, "that the run has trained on": len(keys) - len(test)})


def _trained_on(log: Path) -> Iterator[bytes]:
    with suppress(OSError), log.open("rb") as lines:  # an export has no log
        for line in lines:
            with suppress(ValueError, LookupError, TypeError):  # it may be cut short
                if (sample := json.loads(line))["split"] == "train":
                    yield wording(sample["messages"])
