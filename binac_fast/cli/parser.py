"""From the command line to a command and its keywords. Nothing here loads torch, so that --help is quick."""

import argparse
import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, NoReturn

from binac_fast.cli.commands import COMMANDS
from binac_fast.errors import one_line

ONLY_IN_PYTHON = ("--callbacks", "--quiet")


class _Layout(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=32)

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)  # a flag's name stays whole


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=_Layout, **options)
        self.add_argument("--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="show the version")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {one_line(message)} (see --help)\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> NoReturn:
        from importlib.metadata import version

        print(f"binac-fast {version('binac-fast')}")
        parser.exit()


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the command's keywords, and under "command" the function that takes them."""
    parser, commands = _parsers()
    name = arguments[0] if arguments else ""
    if name not in COMMANDS or not COMMANDS[name].uses:
        return vars(parser.parse_args(arguments))
    if asked := {"-h", "--help", "--help-all"} & {*takewhile(lambda word: word != "--", arguments)}:
        from binac_fast.cli.help import list_settings

        list_settings(commands[name], COMMANDS[name], arguments, everything="--help-all" in asked)
        commands[name].parse_args(["--help"])
    return _with_settings(parser, commands[name], arguments)


def _with_settings(parser: _Parser, command: _Parser, arguments: Sequence[str]) -> dict[str, Any]:
    """Parse a command that takes settings. An unknown flag is passed on, since a user's method may define it."""
    from binac_fast.cli.flags import accept_settings, other_setting

    accept_settings(command)
    known, rest = parser.parse_known_args(arguments)
    others = {word.partition("=")[0] for word in rest if re.match(r"--[a-z][\w-]*(=|$)", word)} - {*ONLY_IN_PYTHON}
    for option in others:
        command.add_argument(option, nargs="*", action="extend", dest=option)
    options = vars(parser.parse_args(arguments))
    for option in sorted(others):
        name, value = other_setting(option, options.pop(option))
        if name in known:
            parser.error(f"unrecognized arguments: {option}")
        options[name] = value
    return options


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    examples = [command.examples[0] for command in COMMANDS.values()]
    parser = _Parser(
        prog="binac",
        description="Train language models from textual feedback.",
        epilog=f"{_examples(examples)}\n\n`binac COMMAND --help` lists a command's flags.",
    )
    subparsers, commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND"), {}
    for name, command in COMMANDS.items():
        commands[name] = sub = subparsers.add_parser(
            name,
            help=command.text,
            description=command.text,
            usage=f"binac {name} {command.usage}",
            epilog=_examples(command.examples),
        )
        sub.set_defaults(command=command.run)
        # A command without settings takes the flag too, and has nothing more to show.
        text = "show every setting, not only the common ones" if command.uses else argparse.SUPPRESS
        sub.add_argument("--help-all", action="help", help=text)
        command.add_arguments(sub)
    return parser, commands


def _examples(lines: Iterable[str]) -> str:
    return "\n  ".join(["examples:", *lines])
