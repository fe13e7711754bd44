"""Tables as Markdown, LaTeX and CSV. The names of arms and tasks are the user's, so each format escapes them."""

import csv
import io
import re
from collections.abc import Sequence

from binac_fast.comparison.tables import Table
from binac_fast.errors import one_line
from binac_fast.runs.records import Line

LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # a row's \\ would read them as its own arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "−": "$-$", "†": r"\textsuperscript{\dag}", "‡": r"\textsuperscript{\ddag}"}
)


def markdown(tables: Sequence[Table]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", one_line(text))

    def row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escaped, cells))} |"

    lines = []
    for table in tables:
        lines += [f"### {escaped(table.title)}", "", row(table.head), "|---" + "|--:" * (len(table.head) - 1) + "|"]
        lines += [*map(row, table.rows), "", escaped(" ".join(table.notes)), ""]
    return "\n".join(lines)


def latex(tables: Sequence[Table]) -> str:
    def escaped(text: str) -> str:
        return re.sub("-(?=-)", "-{}", one_line(text).translate(LATEX))  # two hyphens would be set as one dash

    def row(cells: Sequence[str]) -> str:
        return " & ".join(map(escaped, cells)) + r" \\"

    lines = [r"% Needs \usepackage{booktabs} and \usepackage{graphicx}.", ""]
    for table in tables:
        caption = escaped(" ".join([f"{table.title}.", *table.notes]))
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", r"\resizebox{\linewidth}{!}{%"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(table.head) - 1)}}}", r"\toprule", row(table.head), r"\midrule"]
        lines += [*map(row, table.rows), r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""]
    return "\n".join(lines)


def csv_text(rows: Sequence[Line]) -> str:
    """A name that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    for row in rows:
        writer.writerow(row | {name: re.sub("^(?=[-+=@])", "'", one_line(row[name])) for name in ("task", "arm")})
    return text.getvalue()
