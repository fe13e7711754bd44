"""Reading each row's values by role, and adding its system turn and tools to the prompt."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from binac_fast.data import RowError, Table
from binac_fast.data.columns import Role, candidates, cell, find_column, plain
from binac_fast.data.prompts import as_prompt, as_tools, as_turns, holds_messages
from binac_fast.data.values import is_empty, structured
from binac_fast.errors import UserError
from binac_fast.problem import Problem

CONVERSATIONS = ("messages", "conversation", "conversations")  # columns that hold a prompt with its reply
PROMPT = Role(("prompt", "question", "problem", "query", "instruction", "input"), ("text", *CONVERSATIONS))
SYSTEM = Role(("system", "system_prompt", "system_message"), required=False)
TOOLS = Role(("tools",), required=False)
# Columns that usually hold a part of the problem. A column for option B shows that each option has its own.
_TEXTS = ("body", "context", "passage", "paragraph", "story", "article", "document", "premise", "table", "history")
_FACTS = (*_TEXTS, *(f"{name}s" for name in _TEXTS), "text", "background", "scenario", "narrative", "facts")
_CHOICES = ("choices", "options", "b", "option_b", "optionb", "choice_b", "choiceb", "option_2", "option2", "opb")

Fields = dict[str, Any]  # role -> one row's value; a role that has no column is absent


def find_columns(table: Table, roles: Mapping[str, Role], chosen: Mapping[str, str]) -> dict[str, str]:
    """Return the column of each role that has one. `chosen` holds the user's --column."""
    columns: dict[str, str] = {}
    for role, usual in {**roles, "system": SYSTEM}.items():
        replied = role == "answer" and plain(columns["prompt"]) in CONVERSATIONS
        if column := find_column(table, role, replace(usual, required=False) if replied else usual, chosen.get(role)):
            columns[role] = column
    if columns.get("answer") in columns["prompt"].split("+"):
        raise UserError(f"{table.name}: the column {columns['answer']!r} cannot be both the prompt and the answer")
    if "prompt" not in chosen:
        for column in candidates(table, Role(_FACTS + _CHOICES)):
            if column not in columns.values():
                _require_in_prompt(table, column, columns["prompt"])
    return columns


def read_fields(table: Table, columns: Mapping[str, str]) -> list[Fields]:
    """Read each row by role. A conversation's last reply is cut off, and is the answer if there is no other."""
    records = [{role: cell(row, column) for role, column in columns.items()} for row in table.rows]
    for fields in records if plain(columns["prompt"]) in CONVERSATIONS else ():
        try:
            turns = as_turns(fields["prompt"])
        except RowError:  # the row is named when it is parsed
            continue
        if turns and turns[-1]["role"] == "assistant":
            fields.setdefault("answer", turns.pop()["content"])
            fields["prompt"] = turns
    return records


def with_system_and_tools(problem: Problem, fields: Fields) -> Problem:
    if not is_empty(system := fields.get("system")):
        turns = problem.messages if isinstance(problem.prompt, str) else problem.prompt
        if turns[0]["role"] != "system":
            problem = replace(problem, prompt=as_prompt([{"role": "system", "content": system}, *turns]))
        elif str(system).strip() not in turns[0]["content"]:
            raise RowError("the system column differs from the prompt's system turn; --column system= leaves it out")
    return replace(problem, tools=tools) if "tools" in fields and (tools := as_tools(fields["tools"])) else problem


def _require_in_prompt(table: Table, column: str, prompt: str) -> None:
    """Refuse the table if this column, which usually holds a part of the problem, has text that the prompt lacks."""
    for row in table.rows:
        value, asked = structured(cell(row, column)), structured(cell(row, prompt))
        turns = [turn for turn in asked if isinstance(turn, dict)] if holds_messages(asked) else [{"": asked}]
        text = "\n".join(str(part) for turn in turns for part in turn.values())
        if plain(column) == "text" and text.partition("\n\n")[0] in str(value):
            continue  # the whole example in one string, as Alpaca has it
        if any(not is_empty(x) and str(x).strip() not in text for x in (value if isinstance(value, list) else [value])):
            remedy = "--task choice" if plain(column) in _CHOICES else f"--column prompt={column}+{prompt}"
            raise UserError(
                f"{row.origin}: the column {column!r} holds text that the prompt lacks; "
                f"include it with {remedy}, or leave it out with --column prompt={prompt}"
            )
