"""Train language models from textual feedback, computing every shared token once."""

import importlib
from typing import TYPE_CHECKING, Any

from binac_fast.errors import UserError

if TYPE_CHECKING:
    from binac_fast.api import evaluate, load, solve, train
    from binac_fast.comparison import compare
    from binac_fast.config import Config, setting
    from binac_fast.methods.base import Method
    from binac_fast.methods.binac.config import BinacConfig
    from binac_fast.methods.binac.method import Binac
    from binac_fast.problem import Problem
    from binac_fast.reuse.logprobs import shared_logprobs
    from binac_fast.rollout.context import RolloutContext
    from binac_fast.runs.export import load_peft
    from binac_fast.runs.report import report
    from binac_fast.tasks import TaskDefinition
    from binac_fast.types import Completion, Example, Objective, SamplingParams, Term, Tree, Update

__all__ = [
    "Binac",
    "BinacConfig",
    "Completion",
    "Config",
    "Example",
    "Method",
    "Objective",
    "Problem",
    "RolloutContext",
    "SamplingParams",
    "TaskDefinition",
    "Term",
    "Tree",
    "Update",
    "UserError",
    "compare",
    "evaluate",
    "load",
    "load_peft",
    "report",
    "setting",
    "shared_logprobs",
    "solve",
    "train",
]

_HOMES = {
    "train": "api",
    "evaluate": "api",
    "load": "api",
    "solve": "api",
    "compare": "comparison",
    "load_peft": "runs.export",
    "report": "runs.report",
    "shared_logprobs": "reuse.logprobs",
    "Method": "methods.base",
    "Binac": "methods.binac.method",
    "BinacConfig": "methods.binac.config",
    "RolloutContext": "rollout.context",
    "Completion": "types",
    "Example": "types",
    "SamplingParams": "types",
    "Term": "types",
    "Tree": "types",
    "Update": "types",
    "Objective": "types",
    "Problem": "problem",
    "Config": "config",
    "setting": "config",
    "TaskDefinition": "tasks",
}


def __getattr__(name: str) -> Any:
    """A public name is imported on first use, so that a grader's worker process never loads torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
