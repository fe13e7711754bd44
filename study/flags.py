"""A command's own flags, beside those of `binac train`."""

import argparse
from collections.abc import Sequence
from typing import Any

from binac_fast.cli.flags import accept_settings


def parse_with_settings(own: argparse.ArgumentParser, arguments: Sequence[str] | None) -> dict[str, Any]:
    """The settings have a parser of their own, so that --help lists only the command's flags."""
    options, rest = own.parse_known_args(arguments)
    shared = argparse.ArgumentParser(own.prog, own.usage, allow_abbrev=False)
    accept_settings(shared)
    return vars(options) | vars(shared.parse_args(rest))
