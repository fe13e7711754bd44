"""Problems and graders.

A task is one file here with `load(options) -> Task`, or `generate() -> Task` if it reads no data. It may also have
`defaults(device)`, and for free questions `pose(question)` or worked `EXAMPLES`, and `check(question, reply)` or
`diagnose_posed(unsafe_code, problems, replies)`.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from binac_fast.config.code import is_own
from binac_fast.data.order import draw, fingerprint
from binac_fast.errors import UserError
from binac_fast.problem import Problem
from binac_fast.tasks.base import TaskDefinition, own_task, with_own_task
from binac_fast.tasks.split import fingerprint as wording
from binac_fast.tasks.split import set_aside, unseen, wordings
from binac_fast.tasks.task import Diagnose, Task, TaskOptions

__all__ = [
    "TASKS",
    "Task",
    "TaskDefinition",
    "TaskOptions",
    "diagnoser",
    "draw",
    "fingerprint",
    "is_multi_turn",
    "load_task",
    "own_task",
    "pose",
    "set_aside",
    "task_defaults",
    "unseen",
    "with_own_task",
    "wording",
    "wordings",
]

TASKS = {name: name for name in ("choice", "custom", "gpqa", "gsm8k", "ifeval", "interactive", "math", "mbpp")} | {
    name: f"toy.{name}"
    for name in (
        "commands",
        "files",
        "guess",
        "largest",
        "numbers",
        "picnic",
        "reverse",
        "reverse_shown",
        "secret",
        "twenty_questions",
    )
}


def load_task(name: str, options: TaskOptions) -> Task:
    if not hasattr(module := _module(name), "generate"):
        return module.load(options)
    options.refuse_data(name)
    task = module.generate()
    task = replace(task, train=task.train if options.training else [], test=task.test[: options.eval_size])
    return replace(task, diagnose=task.diagnose or diagnoser(name, options.unsafe_code))


def pose(name: str, question: str) -> Problem:
    """A free question, worded as the task words its own problems."""
    module = _module(name)
    if hasattr(module, "pose"):
        return module.pose(question)
    return Problem(question, examples=getattr(module, "EXAMPLES", ()))


def diagnoser(name: str, unsafe_code: bool) -> Diagnose | None:
    """The task's diagnostics for a free question, if it can have any."""
    module = _module(name)
    if hasattr(module, "check"):
        return partial(_checked, module.check)
    return partial(module.diagnose_posed, unsafe_code) if hasattr(module, "diagnose_posed") else None


def task_defaults(name: str, device: str, method: str) -> dict[str, Any]:
    """Settings that suit the task better than the general defaults. A method's name holds those for it alone."""
    module = _module(name)
    defaults = module.defaults(device) if hasattr(module, "defaults") else {}
    return defaults | defaults.get(method, {})


def is_multi_turn(name: str) -> bool:
    """Whether the task's file sets `MULTI_TURN`: its problems are played in an environment."""
    return getattr(_module(name), "MULTI_TURN", False)


def _checked(check: Callable[[str, str], str], problems: Sequence[Problem], replies: Sequence[str]) -> list[str]:
    from binac_fast.rewards.columns import final_text, question_of  # not above: --help reads the tasks' defaults

    return [check(question_of(p.prompt), final_text(reply)) for p, reply in zip(problems, replies, strict=True)]


def _module(name: str) -> Any:
    if is_own(name):
        return own_task(name)
    if name not in TASKS:
        raise UserError(f"unknown task {name!r}; choose from {', '.join(TASKS)}, or give FILE.py:CLASS")
    return importlib.import_module(f"{__name__}.{TASKS[name]}")
