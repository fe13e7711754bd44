"""A user's own code and data in a setting: FILE.py:NAME, package.module:NAME, or the Python object itself.

A setting is always text, so that it can be stored. For an object that text is "<python>:NAME", and the object itself
is in `config.objects`.
"""

import importlib
import importlib.util
import os
import sys
import zlib
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from binac_fast.config.base import Config
from binac_fast.config.fields import expanded
from binac_fast.config.objects import NO_OBJECTS, Objects
from binac_fast.errors import UserError, describe

T = TypeVar("T")
OBJECT = "<python>:"


def is_object(name: Any) -> bool:
    return isinstance(name, str) and name.startswith(OBJECT)


def is_own(name: Any) -> bool:
    """Whether a setting's value names the user's own code, and not something built in."""
    return isinstance(name, str) and ":" in name


def short_name(name: str) -> str:
    return name.rpartition(":")[2]


def unwrapped(function: Any) -> Any:
    return unwrapped(function.func) if isinstance(function, partial) else function


def name_of(function: Any) -> str:
    function = unwrapped(function)
    return getattr(function, "__name__", type(function).__name__)


def missing_objects(names: dict[str, list[str]]) -> UserError:
    """Make the error for a stored run that was not given its objects again. `names` has their texts, by setting."""
    lacking = " and ".join(
        f"{setting}=" + (", ".join(map(short_name, texts)) if setting not in map(short_name, texts) else "...")
        for setting, texts in names.items()
    )
    return UserError(
        f"this run was given Python objects, which it cannot store: give {lacking} again, "
        "as keywords in Python, or as flags that name their files"
    )


def find_code(name: str, role: str, objects: Objects = NO_OBJECTS) -> Any:
    """Load what `name` stands for in the setting `role`. Return None if its file or module has no such attribute."""
    if (role, name) in objects:
        return objects[role, name]
    if is_object(name):
        raise missing_objects({role: [name]})
    source, _, attribute = name.rpartition(":")
    if source.endswith(".py"):
        return getattr(import_file(source, role), attribute, None)
    if not is_module(name):
        raise UserError(f"{role} {name!r} is neither FILE.py:NAME nor package.module:NAME")
    return getattr(_import_module(source, role), attribute, None)


def find_class(name: str, role: str, base: type[T], objects: Objects = NO_OBJECTS) -> type[T]:
    kind = find_code(name, role, objects)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        source, _, attribute = name.rpartition(":")
        if is_object(name):
            raise UserError(f"{role} takes a subclass of {base.__name__}, the class itself; {attribute} is none")
        raise UserError(f"{source} has no subclass of {base.__name__} named {attribute!r}")
    if lacking := sorted(getattr(kind, "__abstractmethods__", ())):
        raise UserError(f"{role} {kind.__name__} lacks {' and '.join(lacking)}")
    settings = getattr(kind, "Config", Config)
    if role != "env" and not (isinstance(settings, type) and issubclass(settings, Config)):
        raise UserError(f"{kind.__name__}.Config must be a subclass of binac_fast.Config")
    return kind


def is_module(name: str) -> bool:
    """Whether the name has the form package.module:NAME."""
    source = name.rpartition(":")[0]
    return not source.endswith(".py") and all(part.isidentifier() for part in source.split("."))


def code_file(name: str) -> Path | None:
    """Find the file that the name would run, without running it. None for a built-in, an object or an absent module."""
    if name.isidentifier() or is_object(name):
        return None
    source = name.rpartition(":")[0] or name
    file = _module_file(source) if is_module(name) else expanded(source)
    return Path(os.path.realpath(file)) if file else None


def import_file(file: str, role: str) -> ModuleType:
    """Import a user's file, under a name that hides no real module. It runs again only if it has been edited."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"{role} file {file} does not exist")
    source = path.read_bytes()
    name = f"binac_own_{zlib.crc32(bytes(path) + source):08x}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _search_last(path.parent)  # so that it can import the files beside it
    try:
        # Not the loader: its cached bytecode would miss an edit within the same second.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise UserError(f"{role} file {path} failed to load: {describe(error)}") from error
    return module


def _import_module(module: str, role: str) -> ModuleType:
    """Import an installed module, or else one under the current directory."""
    importlib.invalidate_caches()
    if module not in sys.modules and not _is_installed(module.partition(".")[0]) and _module_file(module):
        _search_last(Path.cwd())
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise UserError(f"{role} module {module} is neither installed nor under the current directory") from None
        raise UserError(f"{role} module {module} failed to load: {describe(error)}") from error


def _is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


def _module_file(module: str) -> str | None:
    if module in sys.modules:
        return getattr(sys.modules[module], "__file__", None)
    package, *parts = module.split(".")
    if package in sys.modules:
        folders = getattr(sys.modules[package], "__path__", [])
    elif spec := importlib.util.find_spec(package) or PathFinder.find_spec(package, [str(Path.cwd())]):
        if not parts:
            return spec.origin if spec.has_location else None
        folders = spec.submodule_search_locations or []
    else:
        return None
    files = (Path(folder, "/".join(parts) + ending) for folder in folders for ending in ("/__init__.py", ".py"))
    return next((str(file) for file in files if file.is_file()), None)


def _search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
