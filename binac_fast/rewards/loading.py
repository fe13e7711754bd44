"""Finding a reward function by name."""

from binac_fast.config import NO_OBJECTS, Objects
from binac_fast.config.code import find_code, is_object, is_own
from binac_fast.errors import UserError
from binac_fast.rewards.calling import RewardFunction
from binac_fast.rewards.choice import choice_reward
from binac_fast.rewards.code import code_reward
from binac_fast.rewards.ifeval import ifeval_reward
from binac_fast.rewards.math import math_reward

BUILT_IN: dict[str, RewardFunction] = {f.__name__: f for f in (math_reward, choice_reward, code_reward, ifeval_reward)}


def load_reward(name: str, objects: Objects = NO_OBJECTS) -> RewardFunction:
    """Find a built-in grader, the function that FILE.py:FUNC or package.module:FUNC names, or one of `objects`."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not is_own(name):
        raise UserError(
            f"reward {name!r} is neither FILE.py:FUNC, package.module:FUNC nor one of {', '.join(BUILT_IN)}"
        )
    function, (source, _, attribute) = find_code(name, "reward", objects), name.rpartition(":")
    if hasattr(function, "state_dict") and hasattr(function, "config"):
        raise UserError(f"reward {attribute} is a model; give a function that scores the completions with it")
    if not callable(function) or isinstance(function, type):
        if is_object(name):
            raise UserError(f"reward takes functions and their names, not {function!r:.60}")
        raise UserError(f"reward file {source} has no function {attribute!r}")
    return function
