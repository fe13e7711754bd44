"""The `binac` command. Whatever the user can mend ends in one line and a non-zero exit."""

import logging
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence

from binac_fast.cli.parser import parse
from binac_fast.errors import Interrupted, UserError, first_line, one_line, printable
from binac_fast.trainer.signals import exit_now


def main(arguments: Sequence[str] | None = None) -> int:
    def run() -> None:
        options = parse(sys.argv[1:] if arguments is None else arguments)
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # its retries would bury our one line
        options.pop("command")(**options)

    return exit_status(run)


def exit_status(command: Callable[[], None]) -> int:
    """Run the command and return its exit status. A user's error or a stop is shown in one line."""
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
