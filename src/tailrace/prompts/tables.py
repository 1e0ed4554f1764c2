"""Files and Python objects as rows of named cells, any of which is cheap to read."""

import glob
import hashlib
import itertools
import json
import os
import re
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from tailrace.errors import InputError
from tailrace.prompts.layouts import READERS, SUFFIXES, guess_layout, named_layout
from tailrace.prompts.spool import Spool
from tailrace.prompts.text import opened, pieces

_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?![a-z])")


class Table(ABC):
    name: str
    layout: str
    columns: Sequence[str]
    size: int

    @abstractmethod
    def row(self, row: int) -> Mapping[str, Any]: ...

    @abstractmethod
    def place(self, row: int) -> str:
        """Where a row is, for messages."""

    @abstractmethod
    def digest(self, prompt_column: str) -> str:
        """Of the content, wherever it lies."""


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
    """Read once, into a copy with an offset for each row: zipped, recoded or edited later, all are alike."""

    def __init__(
        self, paths: Sequence[Path], names: Collection[str], layout: str | None, encoding: str | None
    ) -> None:
        super().__init__(paths)
        self._spool, self._lines = Spool(), array("q")
        columns: dict[str, Any] = {}
        digest = hashlib.sha256()
        for path in paths:
            self._starts.append(len(self._lines))
            with opened(path) as file:
                if file.peek(4).startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\xff\xff\xff\xff", b"PAR1")):
                    raise InputError(f"{path} is not text: save it as CSV, JSONL or unzipped Parquet")
                text = pieces(path, file, encoding, ", or give --encoding, such as cp1252")
                head = next(text, "")
                self.layout = layout or guess_layout(path, head, names)
                rows = READERS[self.layout](path, itertools.chain([head], text), names)
                for line, cells, source in rows if head else ():
                    record = (source or json.dumps(cells)).encode()
                    self._spool.append(record)
                    self._lines.append(line)
                    digest.update(record)
                    columns |= cells
        self.columns, self.size, self._digest = list(columns), len(self._lines), digest.hexdigest()
        if self.size:
            self.row(0)  # which flushes the copy, before a fork could share its buffer

    def row(self, row: int) -> Any:
        return json.loads(self._spool[row])

    def place(self, row: int) -> str:
        return f"{super().place(row)}, line {self._lines[row]}"

    def digest(self, prompt_column: str) -> str:
        return self._digest


class Objects(Table):
    """A list of dicts, or a `datasets.Dataset`."""

    name, layout = "the data", "python"

    def __init__(self, rows: Any) -> None:
        if isinstance(rows, Mapping) or not (isinstance(rows, Sequence) or hasattr(rows, "select_columns")):
            keys = f" of {list(rows)!r:.80}: choose one" if isinstance(rows, Mapping) else ""
            raise InputError(
                f"prompts must be a path, a Dataset or a list of dicts, not a {type(rows).__name__}{keys}"
            )
        if not hasattr(rows, "__len__"):
            raise InputError("a streaming dataset has no row numbers: load it without streaming")
        self._rows, self.size = rows, len(rows)
        if hasattr(rows, "select_columns"):
            self._rows, self.columns = rows.with_format(None), rows.column_names
            return
        self._rows = list(rows)
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise InputError(f"{self.place(index)}: expected a dict, not {row!r:.60}")
        self.columns = list(dict.fromkeys(name for row in rows for name in row))

    def row(self, row: int) -> Any:
        return self._rows[row]

    def place(self, row: int) -> str:
        return f"{self.name}, index {row}"

    def digest(self, prompt_column: str) -> str:
        if isinstance(self._rows, list):
            cells = (row.get(prompt_column) for row in self._rows)
        else:  # a dataset's own fingerprint changes with its path
            parts = self._rows.select_columns([prompt_column]).iter(4096)
            cells = (cell for part in parts for cell in part[prompt_column])
        digest = hashlib.sha256()
        for cell in cells:
            text = json.dumps(cell, default=lambda one: one.tolist() if hasattr(one, "tolist") else str(one))
            digest.update(text.encode())
        return digest.hexdigest()


def read_table(source: Any, names: Collection[str], layout: str | None, encoding: str | None) -> Table:
    """`names` are those that the prompt's column may have, by which a header is known."""
    if layout not in (None, *SUFFIXES.values()):
        raise InputError(f"layout must be parquet, json, csv or text, not {layout!r}")
    given = source if isinstance(source, list | tuple) else [source]
    if not (given and all(isinstance(one, str | os.PathLike) for one in given)):
        return Objects(source)
    paths = [path for one in given for path in _files(os.fspath(one))]
    parquet = [layout == "parquet" if layout else _is_parquet(path) for path in paths]
    if not any(parquet):
        return TextFiles(paths, names, layout, encoding)
    if not all(parquet):
        raise InputError(f"{paths[parquet.index(False)]} is not Parquet, as the other files are")

    from tailrace.prompts.parquet import ParquetFiles

    return ParquetFiles(paths)


def _is_parquet(path: Path) -> bool:
    if named_layout(path) == "parquet" or not os.path.isfile(path):  # noqa: PTH113  # a pipe is read only once
        return named_layout(path) == "parquet"
    with opened(path) as file:
        return bool(file.read(4) == b"PAR1")


def _files(given: str) -> list[Path]:
    path = Path(os.path.expanduser(given))  # noqa: PTH111  # unlike Path's, these raise for no name
    if os.path.isdir(path):  # noqa: PTH112
        return _folder(path)
    if os.path.exists(path) or not re.search(r"[*?[]", given):  # noqa: PTH110
        return [path]
    found = [one for one in map(Path, glob.glob(str(path), recursive=True)) if one.is_file()]  # noqa: PTH207
    if not found:
        raise InputError(f"cannot read {given}: no file matches")
    return sorted(found, key=_by_number)


def _folder(folder: Path) -> list[Path]:
    """Its Parquet files, or else its text files, if they are parts of one whole."""
    names = [path.relative_to(folder) for path in folder.rglob("*") if named_layout(path) and path.is_file()]
    names = [name for name in names if not any(part.startswith((".", "_")) for part in name.parts)]
    names = sorted([name for name in names if named_layout(name) == "parquet"] or names, key=_by_number)
    if not names:
        raise InputError(f"{folder} holds no file that ends in {', '.join(SUFFIXES)}")
    kinds = {(name.suffix.lower(), *_SPLIT.findall(str(name).lower())[-1:]): name for name in names[::-1]}
    if len(kinds) > 1:
        one, other, *_ = sorted(kinds.values())
        raise InputError(
            f"{folder} holds both {one} and {other}, which may not belong together: name a file, or a glob"
        )
    return [folder / name for name in names]


def _by_number(path: Path) -> tuple[str, Path]:
    """Part 2 comes before part 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path
