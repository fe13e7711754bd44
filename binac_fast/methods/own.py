"""A method from outside the package. The usual mistakes of its author get an error that names the function."""

import inspect
import json
import math
from collections.abc import Sequence, Sized
from numbers import Real
from typing import Any

from binac_fast.config import Objects
from binac_fast.config.code import find_class
from binac_fast.errors import UserError
from binac_fast.methods.base import Method
from binac_fast.problem import Problem
from binac_fast.rollout import RolloutContext
from binac_fast.types import Completion, Example, Loss, Term, Tree, Update


def own_method(name: str, objects: Objects) -> type[Method[Any]]:
    """The user's class, wrapped so that what its functions return is checked."""
    kind: Any = find_class(name, "method", Method, objects)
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

    # The trainer tells a user's method by its module, and then keeps its code on the main thread.
    Checked.__name__, Checked.__module__ = kind.__name__, kind.__module__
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
    _require_list(update.terms, Term, f"{where}: an Update's terms must be")
    parts: list[Update | Term] = [update, *update.terms]
    for part in parts:
        _require_list(part.examples, Example, f"{where}: an Update's examples must be")
        if not (callable(part.loss) or (part is update and part.loss is None)):
            raise UserError(f"{where}: a loss must be a function of (logp, examples), not {_shown(part.loss)}")
        for example in part.examples:
            _check_example(example, where)
            _check_teacher(example, part.loss, rates, where)
        if part.examples and not update.normaliser > 0:
            raise UserError(f"{where}: an Update's normaliser must be above 0, such as its number of tokens")
    if not all(isinstance(term.name, str) and term.name for term in update.terms):
        raise UserError(f"{where}: a Term needs a name, under which its metrics are logged")


def _check_example(example: Example, where: str) -> None:
    if not isinstance(example.completion, Completion):
        raise UserError(f"{where}: an Example takes one Completion, not {_shown(example.completion)}")
    if example.reward is None:
        raise UserError(f"{where}: an Example's reward is None; await ctx.grade, and leave out ungraded replies")
    for value in (example.reward, example.baseline, example.utility, example.weight):
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise UserError(f"{where}: an Example's numbers must be finite floats, not {_shown(value)}")


def _check_teacher(example: Example, loss: Loss | None, rates: dict[str, float | None], where: str) -> None:
    if (teacher := example.teacher) is None:
        return
    if loss is None:
        raise UserError(f"{where}: an Example's teacher needs a loss of your own, with the parameter teacher_logp")
    if not isinstance(teacher, Completion) or list(teacher.ids) != list(example.completion.ids):
        raise UserError(f"{where}: an Example's teacher must be a Completion with the same ids, as from ctx.move")
    if teacher.adapter is not None and teacher.adapter not in rates:
        raise UserError(f"{where}: there is no adapter {teacher.adapter!r} to be the teacher")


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
