"""Training methods. A method is a file or a folder here whose `METHOD` is a subclass of `Method`."""

import importlib
import importlib.util
import pkgutil
from typing import TYPE_CHECKING, Any

from binac_fast.config import Config
from binac_fast.config.code import is_own
from binac_fast.errors import UserError

if TYPE_CHECKING:
    from binac_fast.methods._base import Method

__all__ = ["METHODS", "Method", "config_class", "method_class"]

METHODS = tuple(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))

_HOMES = {"Method": "methods._base"}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that --help never loads torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"binac_fast.{_HOMES[name]}"), name)


def method_class(name: str) -> "type[Method[Any]]":
    if is_own(name):
        from binac_fast.methods._own import own_method

        return own_method(name)
    if name not in METHODS:
        raise UserError(f"unknown method {name!r}; choose from {', '.join(METHODS)}, or give FILE.py:CLASS")
    return importlib.import_module(f"{__name__}.{name}").METHOD


def config_class(name: str) -> type[Config]:
    """The method's settings. Those in `_configs` are read without importing the method."""
    if name in METHODS and importlib.util.find_spec(module := f"{__name__}._configs.{name}"):
        return importlib.import_module(module).CONFIG
    return method_class(name).Config
