"""A command's import of torch and the engine."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Their objects never die, and the garbage collector would walk them again and again."""
    if "torch" in sys.modules:  # a caller's own process, whose garbage must stay collectable
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
