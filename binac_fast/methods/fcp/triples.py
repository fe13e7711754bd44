"""A file of questions, responses and feedback, for FCP's offline stage."""

from collections.abc import Callable

from binac_fast.data import RowError, read_table
from binac_fast.data.columns import Role, cell, find_column
from binac_fast.data.prompts import as_prompt
from binac_fast.data.values import as_text, is_empty
from binac_fast.errors import UserError
from binac_fast.problem import Problem

ROLES = {
    "prompt": Role(("prompt", "question", "problem", "instruction")),
    "response": Role(("response", "completion", "reply")),
    "feedback": Role(("feedback", "critique")),
    "positive": Role(("positive",), required=False),
}
TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def read_triples(source: str, usable: Callable[[Problem], bool]) -> tuple[list[Problem], int]:
    """The usable rows, with the columns `response`, `feedback` and `positive`, and the count of the others."""
    table, names = read_table(source), {}
    for role, usual in ROLES.items():
        try:
            names[role] = find_column(table, role, usual, None)
        except UserError:  # its advice is --column, which is about --data
            raise UserError(f"{table.name} needs one {role} column, named {' or '.join(usual.names)}") from None
    triples = []
    for row in table.rows:
        values = {role: cell(row, name) if name else None for role, name in names.items()}
        try:
            texts = {role: as_text(values[role], role) for role in ("response", "feedback")}
            triples.append(Problem(as_prompt(values["prompt"]), texts | {"positive": _truth(values["positive"])}))
        except RowError as error:
            raise UserError(f"{row.origin}: {error}") from None
    kept = list(filter(usable, triples))
    if 2 * len(kept) < len(triples):
        raise UserError(
            f"{table.name}: {len(triples) - len(kept)} of {len(triples)} rows are over --max-prompt-tokens or "
            "--max-new-tokens, or ask a question of the evaluation set"
        )
    return kept, len(triples) - len(kept)


def _truth(value: object) -> bool:
    text = "false" if is_empty(value) else str(value).strip().lower()
    if text not in TRUTH:
        raise RowError(f"positive must be true or false, not {value!r:.60}")
    return TRUTH[text]
