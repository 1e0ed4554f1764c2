"""What the commands show. Text from files, models and servers goes through `plain` first."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

log = logging.getLogger("tailrace")

LOG_SECONDS = 10  # between lines of progress, where standard error is no terminal
Progress = Mapping[str, Any]  # as `Rollout.progress` gives it


def printable(text: str) -> str:
    """The text with control characters spelled out, so that the terminal obeys none."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def plain(text: str) -> str:
    """Printable, and on one line."""
    return printable(" ".join(text.split()))


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for index, name in enumerate(header):
        grid.add_column(name, justify="right" if index else "left")
    for row in rows:
        grid.add_row(*(f"{cell:,}" if isinstance(cell, int) else plain(str(cell)) for cell in row))
    return grid


@contextmanager
def showing(
    progress: Callable[[], Progress], reward: Callable[[], float | None], total: int, noun: str
) -> Iterator[None]:
    """Show on standard error how far a rollout is with `total` samples, below what the library logs."""
    errors = console(stderr=True)

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            errors.print(plain(record.getMessage()))

    def line(state: Progress) -> str:
        so_far = "" if (mean := reward()) is None else f", mean reward {mean:.3g}"
        return f"{state['samples']:,} of {total:,} {noun}, {state['seconds']:.0f} s{so_far}"

    def display() -> Group:
        state, bar = progress(), Table.grid(padding=(0, 2))
        bar.add_row(ProgressBar(total=total, completed=state["samples"], width=30), line(state))
        return Group(bar, _engines(state))

    def print_lines() -> None:  # a log file cannot be redrawn
        while not errors.is_terminal and not done.wait(LOG_SECONDS):
            errors.print(line(progress()))

    done, printer = Event(), Thread(target=print_lines, daemon=True)
    printer.start()
    log.addHandler(handler := Handler())
    try:
        with Live(get_renderable=display, console=errors, transient=True):
            yield
    finally:
        log.removeHandler(handler)
        done.set()
        printer.join()


def _engines(state: Progress) -> Table:
    seconds = max(state["seconds"], 1e-9)
    rows = [
        (
            index,
            one["running"],
            one["tokens"],
            round(one["tokens"] / seconds),
            f"{one['idle_seconds'] / seconds:.0%}",
            f"out of service: {one['fault']:.60}" if one["fault"] else "",
        )
        for index, one in enumerate(state["engines"])
    ]
    return table(["engine", "running", "tokens", "tokens/s", "idle", ""], rows)


def flag(name: str) -> str:
    return f"-{name}" if len(name) == 1 else "--" + name.replace("_", "-")
