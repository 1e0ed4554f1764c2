"""Files and Python objects as rows of named cells, any of which is cheap to read."""

import hashlib
import itertools
import json
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from tailrace._dynamic import Cell, Row
from tailrace.errors import InputError
from tailrace.prompts.cells import json_default
from tailrace.prompts.layouts import READERS, guess_layout, header_names
from tailrace.prompts.spool import Spool
from tailrace.prompts.text import HEAD, lines, opened


class Table(ABC):
    name: str
    layout: str
    columns: Sequence[str]
    size: int
    from_arrow = False  # whose nested dicts are padded with nulls

    @abstractmethod
    def row(self, row: int) -> Mapping[str, Cell]: ...

    @abstractmethod
    def place(self, row: int) -> str:
        """Where a row is, for messages."""

    @abstractmethod
    def digest(self, columns: Sequence[str]) -> str:
        """Of these columns at least, wherever they lie."""


class Files(Table):
    def __init__(self, paths: Sequence[Path]) -> None:
        self.name = str(paths[0]) + f" and {len(paths) - 1} more" * (len(paths) > 1)
        self.size = 0
        self._paths = paths
        self._starts: list[int] = []  # each file's first row

    def place(self, row: int) -> str:
        file = bisect_right(self._starts, row) - 1
        return f"{self._paths[file]}, row {row - self._starts[file] + 1}"


class TextFiles(Files):
    """Copied to a spool when they are opened, so a row is one read away even in gzip, and later edits are not seen."""

    def __init__(
        self,
        paths: Sequence[Path],
        names: Collection[str],
        layout: str | None,
        encoding: str | None,
        *,
        any_header: bool,
    ) -> None:
        super().__init__(paths)
        self._spool, self._lines = Spool(), array("q")
        columns: Row = {}
        digest = hashlib.sha256()
        for path in paths:
            self._starts.append(len(self._lines))
            with opened(path) as file:
                if file.peek(4).startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\xff\xff\xff\xff", b"PAR1")):
                    raise InputError(f"{path} is not text: save it as CSV, JSONL or unzipped Parquet")
                text = lines(path, file, encoding, ", or give --encoding, such as cp1252")
                head = _first_lines(text)
                self.layout = layout or guess_layout(path, head, names)
                known = header_names(head, names) if any_header and self.layout == "csv" else names
                rows = READERS[self.layout](path, itertools.chain(head, text), known)
                for line, cells, source in rows if head else ():
                    record = (source or json.dumps(cells)).encode()
                    self._spool.append(record)
                    self._lines.append(line)
                    digest.update(record)
                    columns |= cells
        self.columns, self.size, self._digest = list(columns), len(self._lines), digest.hexdigest()
        if self.size:
            self.row(0)  # which flushes the copy, before a fork could share its buffer

    def row(self, row: int) -> Row:
        cells: Row = json.loads(self._spool[row].decode())
        return cells

    def place(self, row: int) -> str:
        return f"{super().place(row)}, line {self._lines[row]}"

    def digest(self, columns: Sequence[str]) -> str:
        return self._digest


def _first_lines(text: Iterator[str]) -> list[str]:
    head, size = [], 0
    while size < HEAD and (line := next(text, None)) is not None:
        head.append(line)
        size += len(line)
    return head


class Objects(Table):
    """A list of dicts, or a `datasets.Dataset`."""

    name, layout = "the data", "python"

    def __init__(self, rows: Cell) -> None:
        if isinstance(rows, Mapping) or not (isinstance(rows, Sequence) or hasattr(rows, "select_columns")):
            keys = f" of {list(rows)!r:.80}: choose one" if isinstance(rows, Mapping) else ""
            raise InputError(
                f"prompts must be a path, a Dataset or a list of dicts, not a {type(rows).__name__}{keys}"
            )
        if not hasattr(rows, "__len__"):
            raise InputError("a streaming dataset has no row numbers: load it without streaming")
        self.size = len(rows)
        if hasattr(rows, "select_columns"):
            self._rows, self.columns = rows.with_format(None), rows.column_names
            self.from_arrow = True
            return
        self._rows = list(rows)
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise InputError(f"{self.place(index)}: expected a dict, not {row!r:.60}")
        self.columns = list(dict.fromkeys(name for row in rows for name in row))

    def row(self, row: int) -> Mapping[str, Cell]:
        cells: Mapping[str, Cell] = self._rows[row]
        return cells

    def place(self, row: int) -> str:
        return f"{self.name}, index {row}"

    def digest(self, columns: Sequence[str]) -> str:
        digest = hashlib.sha256()
        for column in columns:
            if self.from_arrow:  # a dataset's own fingerprint changes with its path
                parts = self._rows.select_columns([column]).iter(4096)
                cells = (cell for part in parts for cell in part[column])
            else:
                cells = (row.get(column) for row in self._rows)
            for cell in cells:
                digest.update(json.dumps(cell, default=json_default, skipkeys=True).encode())
        return digest.hexdigest()
