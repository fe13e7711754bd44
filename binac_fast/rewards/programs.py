"""The program in a reply, which may be spread over several code blocks between prose and examples of its use."""

import ast
import re
import symtable
import textwrap
import warnings
from dataclasses import dataclass

_FENCE = re.compile(r"``` ?[\w+]*[ \t\r]*\n(.*?)(?:^[ \t]*```|```[ \t\r]*$|\Z)", re.S | re.M)
_DEFINITION = re.compile(r"^(?:(?:async +)?def +(\w+)|class +(\w+)|(\w+) *= *lambda\b)", re.M)
_FUTURE = re.compile(r"^from __future__ import [\w, ]+$", re.M)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True, eq=False)
class _Statement:
    """One at the top level of a block."""

    source: str
    block: int
    defines: bool  # a function or a class
    binds: set[str]
    edits: set[str]  # as in `TABLE[0] = 1` or `TABLE.append(1)`
    reads: set[str]  # global names, at once or when it is called


def find_program(reply: str, tests: str, starter: str = "") -> tuple[str, bool]:
    """The program, and whether the reply defines a name that the tests use.

    It is the last block with such a definition, and whatever that needs of the others. `starter` comes first, and a
    reply without such a definition continues it.
    """
    tested = set(re.findall(r"\w+", tests))
    fenced = [textwrap.dedent(match[1]) for match in _FENCE.finditer(reply)]
    blocks = [reply.partition("\n```")[0], *fenced] if "```" in reply else [reply]
    defining = [n for n, block in enumerate(blocks) if tested & set(map("".join, _DEFINITION.findall(block)))]
    if defining:
        return _joined([starter, *_completed(blocks, defining[-1], tests)]), True
    rest = [reply, *fenced][-1]
    return _joined([starter, textwrap.indent(textwrap.dedent(rest), "    ") if starter else rest]), False


def _joined(parts: list[str]) -> str:
    program = "\n".join(filter(None, parts))
    return "\n".join([*_FUTURE.findall(program), _FUTURE.sub("", program)])  # those must stand first


def _completed(blocks: list[str], main: int, tests: str) -> list[str]:
    if len(blocks) == 1:
        return blocks
    statements = [statement for n, block in enumerate(blocks) for statement in _statements(block, n)]
    own, others = [s for s in statements if s.block == main], [s for s in statements if s.block != main]
    own_names = {name for statement in own for name in statement.binds}
    taken = {statement for statement in others if statement.block < main and "*" in statement.binds}
    found, wanted = set(own_names), {name for statement in own for name in statement.reads}
    wanted |= {name for s in others if _DEFINITION.search(s.source) for name in s.binds} & set(
        re.findall(r"\w+", tests)
    )
    while missing := wanted - found:
        found |= missing
        taken |= {statement for name in missing for statement in _providers(name, others, main)}
        wanted |= {name for statement in taken for name in statement.reads}

    before, after = [], []
    for statement in filter(taken.__contains__, others):
        if not statement.defines and statement.reads & own_names:  # it cannot run until the main block has
            own_names |= statement.binds
            after.append(statement.source)
        else:
            before.append(statement.source)
    return [*before, blocks[main], *after]


def _providers(name: str, statements: list[_Statement], main: int) -> list[_Statement]:
    """A later function corrects an earlier one, while a later value is likely to be an example's."""
    binding = [statement for statement in statements if name in statement.binds]
    if not binding:
        return []
    earlier = [statement for statement in binding if statement.block < main]
    block = (binding[-1] if binding[-1].defines else earlier[-1] if earlier else binding[0]).block
    return [
        statement
        for statement in statements
        if name in statement.binds | statement.edits and (statement.block == block or block < statement.block < main)
    ]


def _statements(block: str, number: int) -> list[_Statement]:
    """None for prose, a shell command or broken code."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return [_statement(node, number) for node in ast.parse(block).body]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _statement(node: ast.stmt, block: int) -> _Statement:
    source, defines = ast.unparse(node), isinstance(node, _DEFINITIONS)
    table = symtable.symtable(source, "reply", "exec")
    binds = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
        binds.add("*")
    return _Statement(source, block, defines, binds, set() if defines else _edited(node), _globals_read(table))


def _edited(statement: ast.stmt) -> set[str]:
    targets: list[ast.expr] = []
    for node in ast.walk(statement):
        match node:
            case ast.Subscript(value=owner, ctx=ast.Store()) | ast.Attribute(value=owner, ctx=ast.Store()):
                targets.append(owner)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):
                targets.append(owner)
    return {ast.unparse(target).partition("[")[0].partition(".")[0] for target in targets}


def _globals_read(table: symtable.SymbolTable) -> set[str]:
    names = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    return names.union(*map(_globals_read, table.get_children()))
