"""Imports run one way, through the layers that docs/architecture.md lists. Those inside functions count too."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.commands import ROOT

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "binac_fast").rglob("*.py")
}
ROWS = re.findall(r"^\| (\d) \| ([^|]+) \|", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.MULTILINE)
LAYERS = {name: int(layer) for layer, paths in ROWS for name in re.findall(r"`(\w+)(?:\.py|/)`", paths)}


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), ".".join(path.parent.relative_to(ROOT).parts))
            for alias in node.names:
                yield name if (name := f"{source}.{alias.name}") in FILES else source


def part(module):
    return [*module.split("."), "__init__"][1]


@pytest.fixture(scope="module")
def modules():
    return {module: set(imported(path)) & FILES.keys() for module, path in FILES.items()}


@pytest.fixture(scope="module")
def parts(modules):
    graph = {}
    for module, targets in modules.items():
        graph.setdefault(part(module), set()).update({*map(part, targets)} - {part(module)})
    return graph


def test_every_part_has_a_layer_and_imports_nothing_above_it(parts):
    assert parts.keys() == LAYERS.keys()
    assert [(name, other) for name in parts for other in parts[name] if LAYERS[other] > LAYERS[name]] == []


def test_at_most_five_modules_lie_loose():
    assert len(list((ROOT / "binac_fast").glob("*.py"))) <= 5


def test_no_import_closes_a_cycle(modules, parts):
    for graph in (modules, parts):
        assert set(TopologicalSorter(graph).static_order()) == graph.keys()  # a CycleError names the cycle


def test_methods_reach_the_model_through_their_context_alone(parts):
    assert not (parts["methods"] | parts["losses"]) & {"model", "engine", "integrations"}


def test_the_engine_knows_no_architecture(modules):
    """Only the memory plan and the start-up check, which come before any engine, read a packed model's shapes."""
    general = {f"binac_fast.model.{name}" for name in ("decoder", "bank", "lora", "chat", "rows")}
    core = [name for name in modules if part(name) == "engine" and not re.search("budgets|self_check", name)]
    assert {target for name in core for target in modules[name] if part(target) == "model"} == general


def test_the_kernels_import_nothing_of_the_trainer():
    names = {name.partition(".")[0] for path in (ROOT / "kernels").rglob("*.py") for name in imported(path)}
    assert "torch" in names and "binac_fast" not in names
