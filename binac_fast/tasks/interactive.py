"""The user's own environment (--env), on the problems of --data or on those that it brings."""

import json
from dataclasses import replace

from binac_fast.config.code import find_class, is_own
from binac_fast.data import RowError, read_table
from binac_fast.data.columns import cell, find_column
from binac_fast.data.fields import PROMPT
from binac_fast.data.prompts import as_prompt
from binac_fast.environments import Environment
from binac_fast.environments.session import blaming
from binac_fast.errors import UserError
from binac_fast.problem import Problem
from binac_fast.tasks.split import Entry, disjoint_task, fingerprint, hold_out
from binac_fast.tasks.task import Task, TaskOptions

MULTI_TURN = True


def load(options: TaskOptions) -> Task:
    kind = _environment(options.env)
    if unknown := [role for role in options.columns if role != "prompt"]:
        raise UserError(f"--column {unknown[0]}=...: an environment gets every column but the prompt by its own name")
    train = []
    if options.training or not options.eval_data:
        train = _entries(kind, _read(options.data, "train", options) if options.data else _own_problems(kind))
    if options.eval_data:
        test = _entries(kind, _read(options.eval_data, "test", options))
    else:
        train, test = hold_out(train)
    return disjoint_task(train, test, options)


def in_environment(problem: Problem, env: str) -> Problem:
    return _played_in(_environment(env), [problem])[0]


def _environment(name: str | None) -> type[Environment]:
    if name is None or not is_own(name):
        raise UserError("the task interactive needs --env FILE.py:CLASS" + (f", not {name!r}" if name else ""))
    return find_class(name, "env", Environment)  # type: ignore[type-abstract]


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


def _read(source: str, split: str, options: TaskOptions) -> list[Problem]:
    table = read_table(source, split)
    prompt, problems = find_column(table, "prompt", PROMPT, options.columns.get("prompt")), []
    assert prompt is not None
    for row in table.rows:
        try:
            others = {column: value for column, value in row.values.items() if column != prompt}
            problems.append(Problem(as_prompt(cell(row, prompt)), others))
        except RowError as error:
            raise UserError(f"{row.origin}: {error}") from None
    return problems


def _entries(kind: type[Environment], problems: list[Problem]) -> list[Entry]:
    """Games may share a prompt and differ in a secret, so the columns too tell problems apart."""
    return [Entry(p, fingerprint(p.prompt, ascii(sorted(p.columns.items())))) for p in _played_in(kind, problems)]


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
