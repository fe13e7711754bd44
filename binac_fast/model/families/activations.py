"""Keeps transformers' Llama config from importing the library's modelling code, which takes a second.

The config shares a module with a validator that needs the activations' names, though no config of ours calls it.
"""

import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

MODULE = "transformers.activations"


class _Deferred(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Activations() if name == "ACT2FN" else getattr(_real(), name)


class _Activations(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return _real().ACT2FN[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_real().ACT2FN)

    def __len__(self) -> int:
        return len(_real().ACT2FN)


@contextmanager
def deferred_activations() -> Iterator[None]:
    """What is imported meanwhile gets a table of activations that imports the real one when it is first used."""
    sys.modules.setdefault(MODULE, _Deferred(MODULE))
    try:
        yield
    finally:
        _withdraw()


def _withdraw() -> None:
    if isinstance(sys.modules.get(MODULE), _Deferred):
        del sys.modules[MODULE]


def _real() -> ModuleType:
    _withdraw()
    return importlib.import_module(MODULE)
