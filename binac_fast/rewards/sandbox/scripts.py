"""Tests as they are published, run so that every check is made and a failure raises."""

import ast
import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any

_RUNNER = re.compile(r"\b(?:unittest|pytest)\.main\(")
_CHECK = re.compile(r"(?:[\w.]+\.)?(?:assert(?! (?:True|1)(?:,|$))|fail|(?:raise|exit)(?!(?: SystemExit)?\(0?\)))")
_CATCH_ALL = re.compile(r"except(?::|.*\b(?:AssertionError|Exception|BaseException)\b)")
_DEFINITION = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def parse_tests(setup: str, tests: list[str]) -> list[ast.Module]:
    """The trees of the set-up and the tests. Raises ValueError for a check that would never run or never fail."""
    trees = [ast.parse(setup, "<test>"), *(_AsScript().visit(ast.parse(test, "<test>")) for test in tests)]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    found = [node for tree in trees[1:] for node in _tests(tree)]
    for node in (node for tree in trees[1:] for node in _run_by(tree) if node not in found):
        if isinstance(node, _DEFINITION) and node.name not in map(_name, nodes) and any(map(_is_check, ast.walk(node))):
            raise ValueError(f"a test defines {node.name} and never calls it; pytest's classes and fixtures do not run")
        if isinstance(node, ast.Import | ast.ImportFrom) and re.match(r"\w+ solution\b", ast.unparse(node)):
            raise ValueError(f"a test has `{ast.unparse(node)}`; write `from solution import NAME`")
    methods = [node for test in found for node in test.body if getattr(node, "name", "").startswith("test")]
    reached = [node for root in (*trees, *found, *methods) for node in _run_by(root)]
    waiting = {node.name: node for node in nodes if isinstance(node, _DEFINITION)}
    for node in reached:  # it grows by what each name that is used defines
        reached += _run_by(waiting.pop(_name(node))) if _name(node) in waiting else ()
    idle = (isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare) for t in trees[1:] for node in t.body)
    always_true = (isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) for node in nodes)
    yields = (isinstance(node, ast.Yield | ast.YieldFrom) for test in (*found, *methods) for node in _run_by(test))
    if any((*idle, *always_true, *yields)) or not any(map(_is_check, reached)):
        raise ValueError("a test cannot fail; write each as `assert x == y`, outside any `try` that catches it")
    return list(map(ast.fix_missing_locations, trees))


def run_script(tree: ast.Module, namespace: dict[str, Any]) -> None:
    """Runs the script, and then the tests that it has defined, even if it has exited with success."""
    try:
        exec(compile(tree, "<test>", "exec"), namespace)
    except SystemExit as error:  # one from the solution has text as its argument
        if error.args not in ((), (0,), (None,)):
            raise
    for test in (namespace[node.name] for node in _tests(tree)):
        unittest = import_module("unittest")  # slow to import
        load = unittest.TestLoader().loadTestsFromTestCase if isinstance(test, type) else unittest.FunctionTestCase
        load(test).run(result := unittest.TestResult())
        assert result.wasSuccessful(), [trace.splitlines()[-1] for _, trace in result.errors + result.failures]


class _AsScript(ast.NodeTransformer):
    """A test runs as the main program, with the reply's names in scope and without a test runner."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant("__main__") if node.id == "__name__" else node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
        return ast.Pass() if node.module == "solution" and not any(name.asname for name in node.names) else node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return ast.Pass() if _RUNNER.search(ast.unparse(node)) else self.generic_visit(node)


def _tests(tree: ast.Module, cases: tuple[str, ...] = ("TestCase",)) -> Iterator[Any]:
    """The unittest classes, and the `test` functions that take no arguments."""
    for node in _run_by(tree):
        if isinstance(node, ast.ClassDef) and any(_name(base) in cases for base in node.bases):
            cases += (node.name,)
            yield node
        elif isinstance(node, ast.FunctionDef) and re.match(r"def test\w*\(\)", ast.unparse(node)):
            yield node


def _run_by(parent: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run with `parent` and can fail it: none inside a definition, a catch-all or after an exit."""
    swallows = any(_CATCH_ALL.match(ast.unparse(handler)) for handler in getattr(parent, "handlers", ()))
    for node in ast.iter_child_nodes(parent):
        if not (swallows and node in getattr(parent, "body", ())):
            yield from (node, *(() if isinstance(node, _DEFINITION) else _run_by(node)))
        if isinstance(parent, ast.Module) and _name(getattr(getattr(node, "value", node), "func", node)) == "exit":
            return


def _name(node: ast.AST) -> str:
    return getattr(node, "id", "") or getattr(node, "attr", "")


def _is_check(node: ast.AST) -> bool:
    return isinstance(node, ast.Assert | ast.Raise | ast.Call) and bool(_CHECK.match(ast.unparse(node)))
