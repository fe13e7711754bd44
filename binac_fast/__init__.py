"""Train language models from textual feedback, computing every shared token once."""

import importlib
from typing import TYPE_CHECKING, Any

from binac_fast.errors import UserError

if TYPE_CHECKING:
    from binac_fast.api import evaluate, load, solve, train
    from binac_fast.reuse.logprobs import shared_logprobs
    from binac_fast.runs.export import load_peft
    from binac_fast.runs.report import report

__all__ = ["UserError", "evaluate", "load", "load_peft", "report", "shared_logprobs", "solve", "train"]

_HOMES = {
    "train": "api",
    "evaluate": "api",
    "load": "api",
    "solve": "api",
    "load_peft": "runs.export",
    "report": "runs.report",
    "shared_logprobs": "reuse.logprobs",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that a grader's worker process never loads torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
