"""`tailrace report`: run folders as one HTML page."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tailrace.cli import terminal


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="A run folder, or several to compare.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="The page to write, in another place.")] = None,
) -> None:
    """Write DIR/report.html: rewards, groups to read, and the engines' load.

    Several folders are compared with the first, in the last one's comparison.html.
    """
    from tailrace.runs.report import write_comparison, write_report

    page = write_comparison(folders, out) if len(folders) > 1 else write_report(folders[0], out)
    print(terminal.plain(str(page)))
