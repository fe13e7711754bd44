"""Graders, the model judge, and users' own reward functions, all in TRL's convention."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from binac_fast.rewards.choice import choice_reward as choice_reward
    from binac_fast.rewards.code import code_diagnostics as code_diagnostics
    from binac_fast.rewards.code import code_reward as code_reward
    from binac_fast.rewards.code import require_sandbox as require_sandbox
    from binac_fast.rewards.endpoint import Endpoint as Endpoint
    from binac_fast.rewards.ifeval import ifeval_diagnostics as ifeval_diagnostics
    from binac_fast.rewards.ifeval import ifeval_reward as ifeval_reward
    from binac_fast.rewards.judge import Complete as Complete
    from binac_fast.rewards.judge import Judge as Judge
    from binac_fast.rewards.loading import load_reward as load_reward
    from binac_fast.rewards.math import math_reward as math_reward
    from binac_fast.rewards.score import Score as Score
    from binac_fast.rewards.weighted import WeightedRewards as WeightedRewards

_EXPORTS = {
    "choice": ["choice_reward"],
    "code": ["code_diagnostics", "code_reward", "require_sandbox"],
    "endpoint": ["Endpoint"],
    "ifeval": ["ifeval_diagnostics", "ifeval_reward"],
    "judge": ["Complete", "Judge"],
    "loading": ["load_reward"],
    "math": ["math_reward"],
    "score": ["Score"],
    "weighted": ["WeightedRewards"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    """Import each name on first use, so that a task loads no grader but its own."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
