"""Run a binac command, a script or a module on the simulated device."""

import argparse
import runpy
import sys
from dataclasses import replace

from sim import CARDS, device, install
from sim.cards import GIB


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m sim", description=__doc__, allow_abbrev=False)
    parser.add_argument("--card", choices=CARDS, default="h100")
    parser.add_argument("--memory", type=float, metavar="GIB", help="instead of the card's own")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as `train --steps 2`, or `script.py`")
    options = parser.parse_args()
    if not options.module and not options.command:
        parser.error("name a binac command, a script, or a module after -m")
    return options


def run(module: list[str] | None, command: list[str]) -> int | None:
    sys.argv = [*(module or []), *command]
    if module:
        runpy.run_module(module[0], run_name="__main__", alter_sys=True)
    elif command[0].endswith(".py"):
        runpy.run_path(command[0], run_name="__main__")
    else:
        from binac_fast.cli import main as binac

        return binac(command)
    return None


def main() -> int | None:
    options = parse()
    card = CARDS[options.card]
    install(replace(card, memory=int(options.memory * GIB)) if options.memory else card)
    try:
        return run(options.module, options.command)
    finally:
        print(device.summary(), file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
