"""verl's `compute_score(data_source, solution_str, ground_truth, extra_info)`, as a function in TRL's convention."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from binac_fast.errors import UserError
from binac_fast.rewards.columns import Texts, last_text
from binac_fast.rewards.score import Score


def from_verl(compute_score: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(compute_score).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def calls(completions: Texts, columns: Mapping[str, Any]) -> list[Any]:
        nothing = [None] * len(completions)
        table = {
            "data_source": columns.get("data_source", nothing),
            "solution_str": list(map(last_text, completions)),
            "ground_truth": gold_answers(columns) or columns.get("ground_truth") or columns.get("answer", nothing),
            "extra_info": [info or {} for info in columns.get("extra_info", nothing)],
        }
        if table["ground_truth"] is nothing and "ground_truth" in parameters:
            raise UserError("a reward in verl's form needs a column `reward_model`, `ground_truth` or `answer`")
        names = [name for name in table if takes_all or name in parameters]
        return [compute_score(**{name: table[name][i] for name in names}) for i in range(len(completions))]

    def reward(completions: Texts, **columns: Any) -> list[Any]:
        return list(map(_score, calls(completions, columns)))

    async def async_reward(completions: Texts, **columns: Any) -> list[Any]:
        return list(map(_score, await asyncio.gather(*calls(completions, columns))))

    return async_reward if inspect.iscoroutinefunction(compute_score) else reward


def gold_answers(columns: Mapping[str, Any]) -> list[Any] | None:
    """Return the gold answers that verl's data keeps in the column `reward_model`, or None for other data."""
    cells = columns.get("reward_model", [None])
    found = all(isinstance(cell, Mapping) and "ground_truth" in cell for cell in cells)
    return [cell["ground_truth"] for cell in cells] if found else None


def _score(result: Any) -> Any:
    """A dict holds the reward as `score`, and may say in `acc` whether the reply is right."""
    if not isinstance(result, Mapping) or not isinstance(result.get("score"), Real):
        return result
    return Score(result["score"], correct=result["acc"] >= 1 if "acc" in result else None)
