"""A file as rows of named cells."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tailrace.errors import InputError
from tailrace.prompts.text import read_text


@dataclass(frozen=True)
class Table:
    path: Path
    columns: Sequence[str]
    size: int
    row: Callable[[int], dict[str, Any]]
    place: Callable[[int], str]  # where a row is, for messages


def read_table(path: Path) -> Table:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"PAR1" and path.suffix.lower() != ".parquet":
                return _jsonl(path)
        return _parquet(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _jsonl(path: Path) -> Table:
    rows, lines = [], []
    # Not splitlines, which also splits on characters that JSON allows inside a string.
    for number, content in enumerate(read_text(path).split("\n"), 1):
        if not content.strip():
            continue
        try:
            row = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: not JSON: {getattr(error, 'msg', error)}") from None
        if not isinstance(row, dict):
            raise InputError(f"{path}, line {number}: expected a JSON object, not {row!r:.60}")
        rows.append(row)
        lines.append(number)
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return Table(path, columns, len(rows), rows.__getitem__, lambda row: f"{path}, line {lines[row]}")


def _parquet(path: Path) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(path).read()
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from None
    return Table(
        path,
        table.column_names,
        table.num_rows,
        lambda row: table.slice(row, 1).to_pylist()[0],
        lambda row: f"{path}, row {row + 1}",
    )
