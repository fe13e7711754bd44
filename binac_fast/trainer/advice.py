"""What a run says when its attempts earn nothing."""

from collections.abc import Sequence

from binac_fast.config import Config, flag
from binac_fast.config.sparse import SPARSE_REWARD
from binac_fast.runs.records import Line
from binac_fast.runs.verdict import SHORTEST_REAL_RUN
from binac_fast.tasks import is_multi_turn

RARELY = 0.1  # attempts that earn something in a smaller share of the steps count as earning nothing


def sparse_advice(config: Config, metrics: Sequence[Line]) -> list[str]:
    """Name the recipe if the attempts of GRPO or Bi-NAC earn nothing, unless the run has that form already."""
    name = {"binac": "attempt_reward", "grpo": "reward"}.get(config.method, "")
    earned = [line[name] != 0 for line in metrics if line.get(name) is not None]
    if len(earned) < SHORTEST_REAL_RUN or sum(earned) >= RARELY * len(earned):
        return []
    if is_multi_turn(config.task) or dict(config).get("distill_weight"):
        return []
    flags = " ".join(f"{flag(setting)} {value}" for setting, value in SPARSE_REWARD.items())
    return [
        f"The attempts earned nothing in {earned.count(False)} of {len(earned)} steps, and reward alone teaches only "
        "what an attempt finds. If a checker's message could lead to the answer, give it as --checker, with the form "
        f"of Bi-NAC in recipes/sparse-reward.toml: --method binac {flags}"
    ]
