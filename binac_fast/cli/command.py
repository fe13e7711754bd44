"""What the parser is told of a command."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

RUN_HELP = "a run's folder, a checkpoint or an export; without one, the untrained --model if given, else the latest run"


class Command(NamedTuple):
    run: Callable[..., object]  # takes the arguments as keywords, and imports torch only once it is called
    text: str
    usage: str
    examples: tuple[str, ...]
    add_arguments: Callable[[argparse.ArgumentParser], None]
    takes_settings: bool = False
