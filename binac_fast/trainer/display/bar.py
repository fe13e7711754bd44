"""The line at the foot of the terminal: what the run is doing now. It redraws itself while the run is busy."""

import time
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from binac_fast.rollout.tallies import Spent


class Bar:
    def __init__(self, console: Console, spent: Spent) -> None:
        """`spent` is the stream's running tally, from which the bar reads the number of replies."""
        self._spent = spent
        self.show("starting")
        self._live = Live(console=console, get_renderable=self._line, transient=True, refresh_per_second=2)
        self._visible = console.is_terminal and not console.quiet

    def start(self) -> None:
        if self._visible:
            self._live.start(refresh=True)

    def stop(self) -> None:
        self._live.stop()

    def show(self, doing: str, done: float | None = None, seconds_left: float | None = None) -> None:
        """Show what the run is doing. `done` runs from 0 to 1, and without it the bar pulses."""
        self._state = doing, done, seconds_left, self._spent.replies, time.monotonic()

    def _line(self) -> Table:
        doing, done, left, before, began = self._state
        elapsed, replies = time.monotonic() - began, self._spent.replies - before
        text = f"{doing}: " + f"{replies:,} replies in " * bool(replies) + f"{elapsed:.0f} s"
        if left and left >= elapsed + 1:
            text += f"; about {timedelta(seconds=round(left - elapsed))} left"
        line = Table.grid(padding=(0, 1))
        bar = ProgressBar(1, done or 0, width=20, pulse=done is None)
        line.add_row(bar, Text(text, no_wrap=True, overflow="ellipsis"))
        return line
