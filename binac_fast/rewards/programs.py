"""The program in a reply, which may be spread over several code blocks between prose and examples of its use."""

import ast
import builtins
import re
import textwrap
import warnings
from contextlib import suppress

_FENCE = re.compile(r"``` ?[\w+]*[ \t\r]*\n(.*?)(?:^[ \t]*```|```[ \t\r]*$|\Z)", re.S | re.M)
_DEFINITION = re.compile(r"^(?:(?:async +)?def +|class +|(?=\w+ *= *lambda\b))(\w+)", re.M)
_ASSIGNMENT = re.compile(r"(\w+)(?::[^=\n]+)? =")
_IMPORT = re.compile(r"(?:from|import) [^*]*")
_FUTURE = re.compile(r"^from __future__ import [\w, ]+$", re.M)
_OPTIONAL = "try: {}\nexcept BaseException: pass"


def find_program(reply: str, tests: str, starter: str = "") -> tuple[str, bool]:
    """Return the program, and whether the reply defines a name that the tests use.

    The program is the last block with such a definition, completed by the other blocks. `starter` comes first. A
    reply without such a definition is taken as the body of the function that `starter` begins.
    """
    tested = set(re.findall(r"\w+", tests))
    fenced = [textwrap.dedent(match[1]) for match in _FENCE.finditer(reply)]
    blocks = [reply.partition("\n```")[0], *fenced] if "```" in reply else [reply]
    defining = [n for n, block in enumerate(blocks) if tested & set(_DEFINITION.findall(block))]
    if defining:
        parts = _completed(blocks, defining[-1], tested)
    else:
        rest = [reply, *fenced][-1]
        parts = [textwrap.indent(textwrap.dedent(rest), "    ") if starter else rest]
    program = "\n".join(filter(None, [starter, *parts]))
    # Python allows `from __future__` imports only at the top.
    return "\n".join([*_FUTURE.findall(program), _FUTURE.sub("", program)]), bool(defining)


def _completed(blocks: list[str], main: int, tested: set[str]) -> list[str]:
    """Surround the main block with the statements of the other blocks, leaving out their examples of use.

    Those statements run first and may fail. A later block's function replaces an earlier block's, but its value does
    not. A later definition that failed because it needs the main block is tried again after it.
    """
    names = "|".join(tested & set(_DEFINITION.findall("\n".join(blocks))))
    example = re.compile(rf"\b(?:{names})\(|^print\(|^(?:{'|'.join(dir(builtins))}) =")
    earlier, later = (
        [code for code in statements(*part) if _DEFINITION.search(code) or not example.search(code)]
        for part in (blocks[:main], blocks[main + 1 :])
    )
    later = [code for code in later if _DEFINITION.search(code) or _ASSIGNMENT.match(code) or _IMPORT.fullmatch(code)]
    before = [f"exec({code!r})" for code in (*later, *earlier, *filter(_DEFINITION.search, later))]
    bound = [(name[1], code) for code in later if (name := _DEFINITION.search(code) or _ASSIGNMENT.match(code))]
    after = [f"{name!r} in dir() or exec({code!r})" for name, code in bound]
    return [*map(_OPTIONAL.format, before), blocks[main], *map(_OPTIONAL.format, after)]


def statements(*blocks: str) -> list[str]:
    """Return the blocks' top-level statements. A block of prose, a shell command or broken code has none."""
    found: list[str] = []
    for block in blocks:
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
            found += map(ast.unparse, ast.parse(block).body)
    return found
