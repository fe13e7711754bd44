"""Graders, the model judge, and users' own reward functions, all in TRL's convention."""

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
