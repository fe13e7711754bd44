"""What the parser is told of a command."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

RUN_HELP = "a run's folder, a checkpoint or an export; without one, the untrained --model if given, else the latest run"
RUN_NOTE = "A setting that is not given is the run's own, or without a run that of `binac train`."
EVERY_USE = ("training", "evaluation", "answering")


class Command(NamedTuple):
    run: Callable[..., object]  # takes the arguments as keywords, and imports torch only once it is called
    text: str
    usage: str
    examples: tuple[str, ...]
    add_arguments: Callable[[argparse.ArgumentParser], None]
    # A command with `uses` takes every setting as a flag. Its help lists those whose `use` mark is one of these.
    uses: tuple[str, ...] = ()
    unlisted: tuple[str, ...] = ()  # settings that the help leaves out all the same
    note: str = ""  # where the value of a setting that is not given comes from; if empty, the help shows the defaults
