"""Terminal output and signal handling that the commands share. User-supplied text is never parsed as markup."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table

PLOT_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_error_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_warning(message: str) -> None:
    """Print `message` to standard error in yellow."""
    _error_console.print(message, style="yellow")


def build_key_value_table(rows: Iterable[tuple[str, str]]) -> Table:
    """Build a two-column table with bold keys and no header."""
    table = Table.grid(padding=(0, 3))
    table.add_column(style="bold")
    table.add_column(no_wrap=False, overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def build_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Build a table with a left-aligned first column and right-aligned value columns."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    return table


@contextmanager
def catch_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether SIGINT, SIGTERM or SIGHUP has arrived, so a machine can stop cleanly.

    SIGHUP stays ignored if it already was, as under nohup.
    """
    stop_event = threading.Event()
    stop_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handled_signals = [
        signal_number
        for signal_number in stop_signals
        if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN
    ]
    previous_handlers = [signal.signal(signal_number, lambda *_: stop_event.set()) for signal_number in handled_signals]
    try:
        yield stop_event.is_set
    finally:
        for signal_number, handler in zip(handled_signals, previous_handlers, strict=True):
            signal.signal(signal_number, handler)


@contextmanager
def show_progress_bars() -> Iterator[Callable[[str, float], None]]:
    """Yield a callback `(task, fraction)` that shows a bar for each task or, in a log, prints a line as each starts."""
    tasks: dict[str, TaskID] = {}
    started_s = time.monotonic()
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2) as bars:

        def update_progress(task: str, fraction: float) -> None:
            if task not in tasks:
                tasks[task] = bars.add_task(task, total=1)
                if not console.is_terminal:
                    console.print(f"{time.monotonic() - started_s:4.0f} s  {task}")
            bars.update(tasks[task], completed=fraction)

        yield update_progress


def format_small_class_warning(count: int, noun: str) -> tuple[str, str]:
    """Return the table row that warns that a class has only `count` samples."""
    return "Caution", f"a class has only {count} {noun}, so its real loss may be far from good_loss"


def print_simulation_notice(*, simulated: bool) -> None:
    """Print a notice if the results come from simulated data."""
    if simulated:
        console.print(
            "Simulated seeds: these results do not apply to real seeds, and such a model drives no real machine."
        )
