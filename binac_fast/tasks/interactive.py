"""The user's own environment (--env), played on the problems of --data or on the environment's own."""

import json
from dataclasses import replace

from binac_fast.config import Config
from binac_fast.config.code import find_class, is_own
from binac_fast.data import RowError, read_table
from binac_fast.data.columns import cell, chosen_columns, find_column
from binac_fast.data.fields import PROMPT
from binac_fast.data.prompts import as_prompt
from binac_fast.data.split import Entry, Split, disjoint_split, hold_out, wording
from binac_fast.environments import Environment
from binac_fast.environments.session import blaming
from binac_fast.errors import UserError
from binac_fast.problem import Problem
from binac_fast.tasks.base import DataTask, ungraded


class Interactive(DataTask):
    multi_turn = True
    reward = staticmethod(ungraded)

    def split_problems(self, training: bool) -> Split:
        config, kind = self.config, _environment(self.config)
        if unknown := [role for role in chosen_columns(config) if role != "prompt"]:
            raise UserError(
                f"--column {unknown[0]}=...: an environment gets every column but the prompt by its own name"
            )
        train = []
        if training or not config.eval_data:
            train = _entries(kind, _read(config.data, "train", config) if config.data else _own_problems(kind))
        if config.eval_data:
            test = _entries(kind, _read(config.eval_data, "test", config))
        else:
            train, test = hold_out(train)
        return disjoint_split(train, test, training, config.eval_size)


def in_environment(problem: Problem, config: Config) -> Problem:
    """Attach the run's environment to a problem, and put its instructions in the system turn."""
    return _played_in(_environment(config), [problem])[0]


def _environment(config: Config) -> type[Environment]:
    name = config.env
    if name is None or not is_own(name):
        raise UserError("the task interactive needs --env FILE.py:CLASS" + (f", not {name!r}" if name else ""))
    return find_class(name, "env", Environment, config.objects)  # type: ignore[type-abstract]


def _own_problems(kind: type[Environment]) -> list[Problem]:
    with blaming(kind):
        problems = list(kind.problems())
    if not problems or not all(isinstance(problem, Problem) for problem in problems):
        raise UserError(f"give --data FILE, or {kind.__name__} a classmethod `problems` that returns Problems")
    try:  # a set or an object prints differently in each process, which would move problems across the split
        json.dumps([dict(problem.columns) for problem in problems])
    except (TypeError, ValueError) as error:
        raise UserError(f"the columns of {kind.__name__}'s problems must be JSON values: {error}") from None
    return problems


def _read(source: str, split: str, config: Config) -> list[Problem]:
    table = read_table(source, split, config.objects)
    prompt, problems = find_column(table, "prompt", PROMPT, chosen_columns(config).get("prompt")), []
    assert prompt is not None
    for row in table.rows:
        try:
            others = {column: value for column, value in row.values.items() if column != prompt}
            problems.append(Problem(as_prompt(cell(row, prompt)), others))
        except RowError as error:
            raise UserError(f"{row.origin}: {error}") from None
    return problems


def _entries(kind: type[Environment], problems: list[Problem]) -> list[Entry]:
    """Games may share a prompt and differ in a secret, so the key covers the columns too."""
    return [Entry(p, wording(p.prompt, ascii(sorted(p.columns.items())))) for p in _played_in(kind, problems)]


def _played_in(kind: type[Environment], problems: list[Problem]) -> list[Problem]:
    with blaming(kind):
        instructions = kind.instructions()
    return [replace(_instructed(problem, instructions), environment=kind) for problem in problems]


def _instructed(problem: Problem, instructions: str) -> Problem:
    if not instructions:
        return problem
    first, *rest = problem.messages
    if first["role"] == "system":
        return replace(problem, prompt=[first | {"content": f"{instructions}\n\n{first['content']}"}, *rest])
    return replace(problem, prompt=[{"role": "system", "content": instructions}, first, *rest])
