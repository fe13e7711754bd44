"""The `binac` command. Whatever the user can mend ends in one line and a non-zero exit."""

import argparse
import logging
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from binac_fast.errors import Interrupted, UserError, first_line, one_line, printable
from binac_fast.trainer.signals import exit_now


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {one_line(message)} (see --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    def run() -> None:
        options = vars(_parser().parse_args(arguments))
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # its retries would bury our one line
        options.pop("command")(**options)

    return exit_status(run)


def exit_status(command: Callable[[], None]) -> int:
    """Runs it. A user's error or a stop is shown in one line."""
    threads = set(threading.enumerate())
    try:
        command()
    except KeyboardInterrupt as interrupt:
        stop = interrupt if isinstance(interrupt, Interrupted) else Interrupted(signal.SIGINT, "interrupted")
        print(stop, file=sys.stderr)
        if not all(thread.daemon for thread in set(threading.enumerate()) - threads):  # such as a hung reward's
            exit_now(128 + stop.signal)
        return 128 + stop.signal
    except Exception as error:
        print(_explained(error), file=sys.stderr)
        return 1
    return 0


def _explained(error: Exception) -> str:
    if isinstance(error, UserError):
        return f"error: {error}"
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
        advice = "lower --micro-batch-tokens, --cache-tokens, --decode-rows or --problems"
        return f"error: out of memory; {advice} ({one_line(first_line(error)):.200})"
    return printable(traceback.format_exc().rstrip())


def _parser() -> argparse.ArgumentParser:
    from binac_fast import api
    from binac_fast.cli.doctor import doctor
    from binac_fast.cli.flags import add_settings

    parser = _Parser(prog="binac", description="Train language models from textual feedback.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Any, text: str, usage: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, usage=f"binac {name} {usage}")
        sub.set_defaults(command=function)
        return sub

    run_help = "a run's folder or a checkpoint; without one, the untrained --model if given, else the latest run"
    add_settings(command("train", api.train, "Train adapters on a task.", "[flags]"))

    sub = command("eval", _evaluate, "Measure held-out accuracy.", "[RUN] [flags]")
    sub.add_argument("run", nargs="?", metavar="RUN", help=run_help)
    sub.add_argument("--save", type=Path, metavar="FILE.json", help="write the figures and transcripts to a new file")
    add_settings(sub)

    sub = command("solve", api.solve, "Answer one question, showing every turn.", "QUESTION [--run RUN] [flags]")
    sub.add_argument("question", metavar="QUESTION")
    sub.add_argument("--run", metavar="RUN", help=run_help)
    add_settings(sub)

    sub = command("report", _report, "Write one HTML page of curves and transcripts.", "[RUN ...] [--out FILE]")
    sub.add_argument("runs", nargs="*", metavar="RUN", help="runs' folders; without one, the latest run")
    sub.add_argument("--out", metavar="FILE", help="report.html unless given: in a single run's folder, else here")

    sub = command("doctor", doctor, "Compare the fast kernels with plain torch on this machine.", "[flags]")
    sub.add_argument("--model", help="check this model, in place of a small random one of each family")
    sub.add_argument("--device", choices=("cpu", "cuda"))
    return parser


def _report(runs: list[str], out: str | None) -> None:
    from binac_fast.runs.report import report

    print(one_line(str(report(*runs, out=out))))


def _evaluate(save: Path | None, **options: Any) -> None:
    from binac_fast import api
    from binac_fast.runs.files import write_json

    if save and (save.exists() or not os.access(save.parent, os.W_OK)):
        raise UserError(f"--save {save} must be a new file in a folder that can be written to")
    result = api.evaluate(**options)
    if save and os.environ.get("RANK", "0") == "0":
        write_json(save, asdict(result))
