"""Tests as they are published, made into code that runs every check and raises if one fails."""

import ast
import re

_RUNNER = re.compile(r"\b(?:unittest|pytest)\.main\(")
_CHECKS = ("assert", "fail", "raises", "exit")  # how the names of calls that check something start
_CATCH_ALL = {"AssertionError", "Exception", "BaseException"}


def parse_tests(setup: str, tests: list[str]) -> list[ast.Module]:
    """The trees of the set-up and the tests. Raises ValueError for a check that would never run or never fail."""
    trees = [ast.parse(setup, "<test>"), *(_AsScript().visit(ast.parse(test, "<test>")) for test in tests)]
    used = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for tree in trees[1:]:
        tree.body += [call for node in tree.body for call in ast.parse(_runner(node, used)).body]
    if not any(map(_checks, trees)):
        raise ValueError("the tests cannot fail; write each as `assert x == y`, outside any `try` that catches it")
    return list(map(ast.fix_missing_locations, trees))


class _AsScript(ast.NodeTransformer):
    """A test runs as the main program, with the reply's names in scope and without a test runner."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant("__main__") if node.id == "__name__" else node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
        return ast.Pass() if node.module == "solution" and not any(name.asname for name in node.names) else node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return ast.Pass() if _RUNNER.search(ast.unparse(node)) else self.generic_visit(node)


def _runner(node: ast.stmt, used: set[str]) -> str:
    """The code that runs the tests which a statement defines."""
    match node:
        case ast.ClassDef(name=name, bases=bases) if any(ast.unparse(base).endswith("TestCase") for base in bases):
            return f"__import__('unittest').defaultTestLoader.loadTestsFromTestCase({name}).debug()"
        case ast.FunctionDef(name=name, args=ast.arguments(args=[]), decorator_list=[]) if name.startswith("test"):
            return f"{name}()"
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            if name not in used and _checks(node):
                raise ValueError(f"a test defines {name} and never calls it; pytest's classes and fixtures are not run")
        case ast.Expr(value=ast.Compare()) | ast.Assert(test=ast.Tuple()):
            raise ValueError(f"the test {ast.unparse(node)!r:.60} cannot fail; write it as `assert x == y`")
        case ast.Import(names=[ast.alias(name="solution")]) | ast.ImportFrom(module="solution"):
            raise ValueError(f"a test has `{ast.unparse(node)}`; write `from solution import NAME`")
    return ""


def _checks(node: ast.AST) -> bool:
    """Whether the code holds a check whose failure is not caught."""
    if isinstance(node, ast.Try) and any(not h.type or ast.unparse(h.type) in _CATCH_ALL for h in node.handlers):
        return any(map(_checks, [*node.handlers, *node.orelse, *node.finalbody]))
    if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2].startswith(_CHECKS):
        return True
    return isinstance(node, ast.Assert | ast.Raise) or any(map(_checks, ast.iter_child_nodes(node)))
