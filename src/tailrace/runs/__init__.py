"""The run folder. Importing this loads neither torch nor pyarrow."""

from tailrace.runs.journal import Entry
from tailrace.runs.reader import RunReader
from tailrace.runs.run import Run

__all__ = ["Entry", "Run", "RunReader"]
