"""Graders, the model judge, and users' own reward functions, all in TRL's convention."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from binac_fast.rewards.choice import choice_reward
    from binac_fast.rewards.code import code_diagnostics, code_reward, require_sandbox
    from binac_fast.rewards.endpoint import Endpoint
    from binac_fast.rewards.ifeval import ifeval_diagnostics, ifeval_reward
    from binac_fast.rewards.judge import Complete, Judge
    from binac_fast.rewards.loading import load_reward
    from binac_fast.rewards.math import math_reward
    from binac_fast.rewards.score import Score
    from binac_fast.rewards.weighted import WeightedRewards

__all__ = [
    "Complete",
    "Endpoint",
    "Judge",
    "Score",
    "WeightedRewards",
    "choice_reward",
    "code_diagnostics",
    "code_reward",
    "ifeval_diagnostics",
    "ifeval_reward",
    "load_reward",
    "math_reward",
    "require_sandbox",
]

_HOMES = {
    "choice_reward": "choice",
    "code_diagnostics": "code",
    "code_reward": "code",
    "require_sandbox": "code",
    "Endpoint": "endpoint",
    "ifeval_diagnostics": "ifeval",
    "ifeval_reward": "ifeval",
    "Complete": "judge",
    "Judge": "judge",
    "load_reward": "loading",
    "math_reward": "math",
    "Score": "score",
    "WeightedRewards": "weighted",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that a task loads no grader but its own."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
