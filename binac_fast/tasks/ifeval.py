"""Instructions whose constraints a program can check. The critic is told which ones an attempt broke."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from binac_fast.data import RowError
from binac_fast.data.columns import Role
from binac_fast.data.fields import PROMPT, Fields
from binac_fast.data.prompts import as_prompt
from binac_fast.data.split import Entry, wording
from binac_fast.data.values import as_list, as_text, structured
from binac_fast.problem import Problem
from binac_fast.rewards.ifeval import ifeval_diagnostics, ifeval_reward, require_checker
from binac_fast.tasks.base import Task
from binac_fast.tasks.tables import Parser, TableTask

_COUNT_NAME = re.compile("^num_|^nth_|frequency$")
_WHOLE = re.compile(r"(\d{1,9})(?:\.0+)?")


class IfEval(TableTask):
    roles: ClassVar = {"prompt": PROMPT, "instructions": Role(("instruction_id_list",)), "kwargs": Role(("kwargs",))}
    train_source = "google/IFEval:train"  # the only split, so a share of it is held out
    reward = staticmethod(ifeval_reward)
    diagnoses_free_questions = False

    def build_task(self, training: bool) -> Task:
        require_checker()
        return super().build_task(training)

    def diagnose_batch(self, problems: Sequence[Problem], replies: Sequence[str]) -> list[str]:
        return diagnose(problems, replies)

    def parser(self, records: Sequence[Fields]) -> Parser:
        return _entry


def diagnose(problems: Sequence[Problem], replies: Sequence[str]) -> list[str]:
    """Name the constraints that each reply breaks. This also serves other tasks under `--reward ifeval_reward`."""
    return ifeval_diagnostics(
        completions=list(replies),
        instruction_id_list=[problem.columns.get("instruction_id_list") for problem in problems],
        kwargs=[problem.columns.get("kwargs") for problem in problems],
        prompts=[problem.prompt for problem in problems],
    )


def _entry(fields: Fields) -> Entry:
    prompt = as_prompt(fields["prompt"])
    prompt = prompt.strip() if isinstance(prompt, str) else prompt
    names = [as_text(name, "instruction id") for name in as_list(fields["instructions"], "list of instruction ids")]
    arguments = [_arguments(item) for item in as_list(fields["kwargs"], "kwargs")]
    if not names or len(names) != len(arguments):
        raise RowError(f"{len(names)} instruction ids and {len(arguments)} kwargs; give one or more of each, in pairs")
    return Entry(Problem(prompt, {"instruction_id_list": names, "kwargs": arguments}), wording(prompt))


def _arguments(item: Any) -> dict[str, Any]:
    given = {} if item is None else structured(item)
    if not isinstance(given, dict):
        raise RowError(f"each of the kwargs must be an object, not {item!r:.60}")
    # Arrow gives every object all keys, the missing ones as None.
    return {k: _count(v, k) if _COUNT_NAME.search(k) else v for k, v in given.items() if v is not None}


def _count(value: Any, name: str) -> int:
    if not (whole := _WHOLE.fullmatch(str(value))):
        raise RowError(f"{name} must be a whole number, not {value!r:.60}")
    return int(whole[1])
