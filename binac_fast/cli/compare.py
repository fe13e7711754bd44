"""The command that compares recipes over several seeds."""

import argparse
from typing import Any

import binac_fast
from binac_fast.cli.command import EVERY_USE, Command


def _compare(sources: list[str], **options: Any) -> None:
    binac_fast.compare(*sources, **options)


def _arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="RECIPE",
        help="config files to train, or finished runs' folders; on each task, the first is the baseline",
    )
    parser.add_argument("--seeds", type=int, metavar="N", help="how many runs each recipe gets [3]")
    parser.add_argument("--first-seed", type=int, metavar="N", help="the seeds count up from this one [1]")
    parser.add_argument(
        "--jobs", type=int, default=1, metavar="N", help="runs at a time, each on one GPU or a share of the cores [1]"
    )
    parser.add_argument(
        "--clock", choices=("wall", "processor"), default="wall", help="the time that is made equal [wall]"
    )


COMPARE = Command(
    _compare,
    "Train recipes on several seeds, and write a paper's tables and curves.",
    "RECIPE... [flags]",
    (
        "binac compare grpo.toml binac.toml --seeds 5",
        "binac compare grpo.toml binac.toml --token-budget 200000 --eval-every-tokens 50000 --steps 10000",
        "binac compare runs/a runs/b runs/c runs/d --out tables",
    ),
    _arguments,
    uses=EVERY_USE,
    unlisted=("method", "seed", "resume", "out"),
    note="Every flag of `binac train` is taken, and outranks the recipes. "
    "--out is the comparison's folder, runs/compare unless given.",
)
