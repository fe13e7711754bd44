"""The form of Bi-NAC for problems that no attempt solves. recipes/sparse-reward.toml holds the same settings."""

from typing import Any

SPARSE_REWARD: dict[str, Any] = {
    "critique_on": "unsolved",
    "critique_share": 0.4,
    "group_size": 1,
    "feedbacks": 4,
    "revisions": 1,
    "explore_share": 0.5,
    "revision_context": "problem",
    "distill_weight": 1.0,
    "utility_weight": 0.0,
}
