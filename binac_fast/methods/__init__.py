"""Training methods. A method is a file or a folder here whose `METHOD` is a subclass of `Method`."""

import importlib
from typing import TYPE_CHECKING, Any

from binac_fast.config import Config
from binac_fast.config.code import is_own
from binac_fast.errors import UserError

if TYPE_CHECKING:
    from binac_fast.methods.base import Method

__all__ = ["METHODS", "Method", "config_class", "method_class"]

METHODS = ("binac", "fcp", "golf", "grpo", "nlac", "sdpo")

_HOMES = {"Method": "methods.base"}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that --help never loads torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"binac_fast.{_HOMES[name]}"), name)


def method_class(name: str) -> "type[Method[Any]]":
    if is_own(name):
        from binac_fast.methods.own import own_method

        return own_method(name)
    if name not in METHODS:
        raise UserError(f"unknown method {name!r}; choose from {', '.join(METHODS)}, or give FILE.py:CLASS")
    return importlib.import_module(f"{__name__}.{name}.method").METHOD


def config_class(name: str) -> type[Config]:
    """The method's settings. A built-in method's are read without importing the method."""
    if name in METHODS:
        return importlib.import_module(f"{__name__}.{name}.config").CONFIG
    return method_class(name).Config
