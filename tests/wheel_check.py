"""Builds the sdist and, from it, the wheel, and uses that from outside the checkout. `make test-wheel` runs this file.

The wheel gets a new environment that borrows this one's dependencies, so torch is not installed again.
"""

import ast
import json
import os
import site
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.commands import ROOT, as_flags, small

PACKAGES = [ROOT / "binac_fast", ROOT / "kernels" / "binac_kernels"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sources(folder):
    return [p for p in folder.rglob("*") if p.is_file() and p.suffix != ".so" and "__pycache__" not in p.parts]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, cwd=ROOT)
    return folder


@pytest.fixture(scope="module")
def installed(dist, tmp_path_factory):
    """The new environment's bin folder."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *dist.glob("*.whl"), cwd=folder)
    # Python runs no .pth file in a folder added this way, so the editable install of the checkout stays out.
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return python.parent


def test_the_sdist_holds_the_source_and_no_other_folder(dist):
    with tarfile.open(*dist.glob("*.tar.gz")) as archive:
        paths = [Path(*Path(name).parts[1:]) for name in archive.getnames()]
    assert {p.relative_to(ROOT) for folder in [*PACKAGES, ROOT / "csrc"] for p in sources(folder)} <= set(paths)
    folders = {path.parts[0] for path in paths if len(path.parts) > 1}
    assert folders == {"binac_fast", "kernels", "csrc", "docs", "examples", "recipes"}
    assert not [path for path in paths if path.suffix in (".so", ".pyc")]


def test_the_wheel_holds_the_packages_the_extension_and_the_licence(dist):
    with zipfile.ZipFile(*dist.glob("*.whl")) as archive:
        names = set(archive.namelist())
    info = f"binac_fast-{PROJECT['version']}.dist-info/"
    expected = {str(path.relative_to(package.parent)) for package in PACKAGES for path in sources(package)}
    expected.add(f"binac_kernels/_native{EXTENSION_SUFFIXES[0]}")
    assert {name for name in names if not name.startswith(info)} == expected
    assert f"{info}licenses/LICENSE" in names


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_what_is_imported_is_declared_and_what_is_required_is_imported():
    def names(requirements):
        return {canonicalize_name(Requirement(text).name) for text in requirements}

    modules = {name for package in PACKAGES for path in package.rglob("*.py") for name in imported_modules(path)}
    modules -= sys.stdlib_module_names | {package.name for package in PACKAGES}
    owners = {"fla": ["fla-core"], **packages_distributions()}  # that extra is not installed here
    imported = {canonicalize_name(owners.get(module, [module])[0]) for module in modules}
    extras = PROJECT["optional-dependencies"]
    optional = names(text for extra in extras.keys() - {"dev", "bench"} for text in extras[extra])
    assert imported - optional == names(PROJECT["dependencies"])


KERNELS = """
import json, sys, binac_kernels, binac_kernels._native as native
print(json.dumps({"files": [binac_kernels.__file__, native.__file__], "modules": list(sys.modules)}))
"""


def test_the_kernels_load_neither_transformers_nor_the_trainer(installed, tmp_path):
    loaded = json.loads(run(installed / "python", "-c", KERNELS, cwd=tmp_path))
    assert all(Path(file).is_relative_to(installed.parent) for file in loaded["files"])
    assert not {"transformers", "binac_fast"} & set(loaded["modules"])


GRADERS = r"""
import json, binac_fast.rewards as rewards
math = rewards.math_reward(completions=[r"\boxed{\frac{2}{4}}", r"\boxed{\frac{1}{3}}"], answer=["0.5"] * 2)
code = rewards.code_reward(completions=["def f(): return 1", "def f(): return 2"], test_list=[["assert f() == 1"]] * 2)
print(json.dumps({"file": rewards.__file__, "scores": [*math, *code]}))
"""


def test_the_graders_start_their_workers_and_the_sandbox(installed, tmp_path):
    graded = json.loads(run(installed / "python", "-c", GRADERS, cwd=tmp_path))
    assert Path(graded["file"]).is_relative_to(installed.parent)
    assert graded["scores"] == [1, 0, 1, 0]


def test_the_command_trains_and_writes_its_report(installed, tiny_model, tmp_path):
    out = tmp_path / "run"
    run(installed / "binac", "train", *as_flags(small(tiny_model(), out)), cwd=tmp_path)
    assert [json.loads(line)["step"] for line in (out / "metrics.jsonl").read_text().splitlines()] == [1, 2]
    assert (out / "adapters" / "actor" / "adapter_model.safetensors").is_file()
    assert (out / "report.html").is_file()
