"""Python objects in the settings: how they are named, and which a stored run must be given again."""

from collections.abc import Iterable, Mapping
from typing import Any

from binac_fast.config import Config
from binac_fast.config.code import OBJECT, is_missing, missing_objects, name_of
from binac_fast.config.fields import Named, listed
from binac_fast.errors import UserError


def with_named_objects(given: Mapping[str, Any]) -> dict[str, Any]:
    """Each object becomes a text that carries it. `reward` is a list already."""
    named = dict(given)
    for setting in ("data", "eval_data", "method", "task", "env"):
        if not isinstance(value := given.get(setting), str | None):
            named[setting] = Named(OBJECT + (setting if "data" in setting else name_of(value)), value)
    if rewards := given.get("reward"):
        named["reward"] = _named_rewards(rewards)
    if callable(chosen := given.get("accuracy_reward")):
        if chosen not in (rewards or ()):
            raise UserError(f"accuracy_reward {name_of(chosen)} is not among the functions given as reward")
        named["accuracy_reward"] = named["reward"][given["reward"].index(chosen)].removeprefix(OBJECT)
    if not isinstance(model := given.get("model", ""), str | None):
        raise UserError(f"model takes an alias, a Hub id or a folder, not an object of type {type(model).__name__}")
    return named


def require_objects(config: Config, settings: Iterable[str]) -> None:
    names = {setting: listed(getattr(config, setting)) for setting in settings}
    if lacking := {setting: texts for setting, texts in names.items() if any(map(is_missing, texts))}:
        raise missing_objects(lacking)


def _named_rewards(rewards: list[Any]) -> list[str]:
    """A built-in grader goes by its name, and so need not be given again. Two lambdas are told apart by a number."""
    if all(isinstance(reward, str) for reward in rewards):
        return rewards
    from binac_fast.rewards.loading import BUILT_IN
    from binac_fast.rewards.weighted import distinct

    def named(reward: Any, name: str) -> str:
        if isinstance(reward, str):
            return reward
        return (
            name_of(reward) if any(reward is grader for grader in BUILT_IN.values()) else Named(OBJECT + name, reward)
        )

    return list(map(named, rewards, distinct([r if isinstance(r, str) else name_of(r) for r in rewards])))
