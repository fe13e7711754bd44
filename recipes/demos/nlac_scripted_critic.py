"""The NLAC demonstration with a rule in place of the critic's ratings, to show the actor's half of the loop alone.

The rule reads what the critic reads: a guess is good if it agrees with the range and the hints so far.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import binac_fast
from binac_fast.problem import Messages
from binac_fast.rollout import RolloutContext


def consistent(request: Messages) -> bool:
    opening, *hints, action, _ = (turn["content"] for turn in request[2:])
    low, high = map(int, re.findall(r"\d", opening))
    for side, digit in re.findall(r"(Higher|Lower) than (\d)", " ".join(hints[1::2])):
        low, high = (max(low, int(digit) + 1), high) if side == "Higher" else (low, min(high, int(digit) - 1))
    return action in map(str, range(low, high + 1))


async def rate(ctx: RolloutContext, requests: Sequence[Messages]) -> list[float]:
    return [2.0 if consistent(request) else -2.0 for request in requests]


if __name__ == "__main__":
    with patch("binac_fast.methods.nlac.method.log_odds", rate):
        recipe = Path(__file__).with_name("nlac-guess.toml")
        binac_fast.train(recipe, steps=10, critic_warmup=0, replay_batch=48, minibatches=3, lr=5e-4)
