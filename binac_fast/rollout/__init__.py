"""Running many problems' rollouts at once: the engine batches whatever they all are waiting for."""

from binac_fast.rollout.context import RolloutContext
from binac_fast.rollout.stream import Stream

__all__ = ["RolloutContext", "Stream"]
