"""Training methods. A method is a file or a folder here whose `METHOD` is a subclass of `Method`."""

import importlib
import pkgutil
from typing import Any

from binac_fast.errors import UserError
from binac_fast.methods._base import Method

__all__ = ["METHODS", "Method", "method_class"]

METHODS = tuple(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))


def method_class(name: str) -> type[Method[Any]]:
    if name not in METHODS:
        raise UserError(f"unknown method {name!r}; choose from {', '.join(METHODS)}")
    return importlib.import_module(f"{__name__}.{name}").METHOD
