"""A method from outside the package. Its author's usual mistakes are named where they are made."""

import inspect
import json
import math
from collections.abc import Sequence, Sized
from numbers import Real
from typing import Any

from binac_fast.config.code import find_class
from binac_fast.errors import UserError
from binac_fast.methods.base import Method
from binac_fast.problem import Problem
from binac_fast.rollout import RolloutContext
from binac_fast.types import Completion, Example, Tree, Update


def own_method(name: str) -> type[Method[Any]]:
    kind: Any = find_class(name, "method", Method)
    for function in ("rollout", "updates", "evaluation"):
        if not inspect.iscoroutinefunction(inspect.unwrap(getattr(kind, function))):
            raise UserError(f"{kind.__name__}.{function} must be written `async def`, and return its result")

    own_rollout = not kind.rollout.__module__.startswith("binac_fast.")

    class Checked(kind):
        async def rollout(self, problem: Problem, ctx: RolloutContext) -> Tree:
            tree = await super().rollout(problem, ctx)
            _check_tree(tree, f"{kind.__name__}.rollout")
            return tree

        async def updates(self, trees: Sequence[Tree], ctx: RolloutContext) -> list[Update]:
            if own_rollout and trees and not any(tree.turns or tree.examples for tree in trees):
                raise UserError(f"{kind.__name__}.rollout returned no replies: put them in the Tree's `turns`")
            updates, where = await super().updates(trees, ctx), f"{kind.__name__}.updates"
            _require_list(updates, Update, f"{where} must return")
            for update in updates:
                _check_update(update, self.config.learning_rates(), where)
            return updates

        def state(self) -> Any:
            try:
                json.dumps(state := super().state(), allow_nan=False)
            except (TypeError, ValueError) as error:
                raise UserError(f"{kind.__name__}.state must return JSON values: {error}") from None
            return state

    Checked.__name__ = kind.__name__
    return Checked


def _check_tree(tree: Any, where: str) -> None:
    if not isinstance(tree, Tree):
        raise UserError(f"{where} must return a Tree, not {_shown(tree)}")
    _require_list(tree.turns, Completion, f"{where}: the Tree's turns must be")
    for name, values in tree.metrics.items():
        if not isinstance(values, Sized):
            raise UserError(f"{where}: the metric {name!r} must be a list of numbers, not {_shown(values)}")


def _check_update(update: Update, rates: dict[str, float | None], where: str) -> None:
    if rates.get(update.adapter) is None:
        trained = ", ".join(name for name, rate in rates.items() if rate is not None)
        raise UserError(f"{where} trains the adapter {update.adapter!r}; the config's learning_rates names {trained}")
    _require_list(update.examples, Example, f"{where}: an Update's examples must be")
    for example in update.examples:
        if not isinstance(example.completion, Completion):
            raise UserError(f"{where}: an Example takes one Completion, not {_shown(example.completion)}")
        if example.reward is None:
            raise UserError(f"{where}: an Example's reward is None; await ctx.grade, and leave out ungraded replies")
        for value in (example.reward, example.baseline, example.utility, example.weight):
            if not (isinstance(value, Real) and math.isfinite(value)):
                raise UserError(f"{where}: an Example's numbers must be finite floats, not {_shown(value)}")
    if update.examples and not update.normaliser > 0:
        raise UserError(f"{where}: an Update's normaliser must be above 0, such as its number of tokens")


def _require_list(values: Any, kind: type, demand: str) -> None:
    for value in values if isinstance(values, list | tuple) else [None]:
        if not isinstance(value, kind):
            found = f"one that holds {_shown(value)}" if isinstance(values, list | tuple) else _shown(values)
            raise UserError(f"{demand} a list of {kind.__name__}s, not {found}")


def _shown(value: Any) -> str:
    if inspect.iscoroutine(value):
        value.close()
        return "a call that lacks its `await`"
    return repr(value) if isinstance(value, Real | None) else f"a {type(value).__name__}"
