"""The process that runs the tests. It reports one JSON line when it starts the reply's code, then one per test."""

import ast
import builtins
import collections
import json
import math
import reprlib
import sys
from importlib import import_module
from typing import IO

from .remote import Lost, Solution
from .scripts import parse_tests, run_script
from .solution import new_namespace

# Tests often lean on the solution's imports. What they compare with must not be the solution's to redefine.
_TRUSTED = {"isclose": math.isclose, "exit": sys.exit} | {name: vars(collections)[name] for name in collections.__all__}
_TRUSTED |= {name: value for name, value in vars(builtins).items() if name != "__name__"}
_MODULES = {name: name for name in sys.stdlib_module_names} | {"np": "numpy", "numpy": "numpy"}
_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = _SHORT.maxdict = _SHORT.maxset = 20
_SHORT.maxstring = _SHORT.maxother = 200


def check(code: str, setup: str, tests: list[str], solution: Solution, report: IO[str]) -> None:
    """Run the tests and report on each. An exception before the first line of the report is never the reply's fault."""
    namespace = new_namespace()
    trees = parse_tests(setup, tests)
    setup_code, *_ = [compile(tree, "<test>", "exec") for tree in trees]
    modules, wanted = _free_names(trees)
    namespace |= {name: import_module(_MODULES[name]) for name in modules}
    namespace |= _TRUSTED
    shared = [node for node in trees[0].body if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef)]
    for tree in trees:  # a package that is missing would else fail every reply
        imports = [ast.unparse(node) for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        exec("\n".join(imports), namespace if tree is trees[0] else {})
    solution.ask("run", "\n".join(map(ast.unparse, shared)))  # the rest may hold expected values
    print(json.dumps("started"), file=report, flush=True)

    def load() -> None:
        solution.ask("run", code)
        for name in sorted(wanted - (namespace.keys() - _TRUSTED.keys())):  # a star import may have defined it
            namespace[name] = solution.ask("name", name)
        exec(setup_code, namespace)

    def attempt(step: ast.Module | None) -> str:
        solution.returned = []
        try:
            load() if step is None else run_script(step, namespace)
        except AssertionError as error:
            if solution.returned:
                return f"returned {_SHORT.repr(solution.returned[0])}"
            return f"raised AssertionError: {error}"[:300]
        except (Exception, SystemExit) as error:
            return f"raised {type(error).__name__}: {error}"[:300]
        return ""

    broken = attempt(None)
    for step in trees[1:]:
        failure = broken or attempt(step)
        if solution.lost:
            raise Lost
        print(json.dumps(failure), file=report, flush=True)


def _free_names(trees: list[ast.Module]) -> tuple[set[str], set[str]]:
    """The modules that the tests use without importing them, and the names that they expect of the solution."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {name.id for name in names if not isinstance(name.ctx, ast.Load)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {getattr(node, "asname", None) or getattr(node, "name", None) or "" for node in nodes}
    free = {name.id for name in names} - bound
    owners = {getattr(node.value, "id", "") for node in nodes if isinstance(node, ast.Attribute)}
    modules = free & owners & _MODULES.keys()
    if wanted := free - modules - _TRUSTED.keys():
        return modules, wanted
    # The function under test has a builtin's name, as in `assert sum(10, 15) == 6`: it is the innermost call.
    # The first test tells; a later one may be a whole script, which calls builtins of its own.
    calls = [node for tree in trees[:2] for node in ast.walk(tree) if isinstance(node, ast.Call)]
    innermost = [call for call in calls if sum(isinstance(node, ast.Call) for node in ast.walk(call)) == 1]
    return modules, free & {getattr(call.func, "id", "") for call in innermost}
