"""`tailrace report`: a run folder as one HTML page."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from tailrace.cli import terminal


def report(folder: Annotated[Path, Argument(metavar="DIR", help="A run folder.")]) -> None:
    """Write DIR/report.html: the engines' load over time, lengths, metrics and groups to read."""
    from tailrace.runs.report import write_report

    print(terminal.plain(str(write_report(folder))))
