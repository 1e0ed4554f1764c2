"""Reading a run folder, without its lock and without torch."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import msgspec

from tailrace.errors import FormatError
from tailrace.runs import journal, layout
from tailrace.runs.journal import Entry

if TYPE_CHECKING:
    import pyarrow as pa


class RunReader:
    """What a run has recorded so far. Another process may be writing it; memory holds one batch at a time."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.settings = layout.read_settings(self.path)

    def entries(self) -> Iterator[Entry]:
        """The journal's line for each batch."""
        # The command may have replaced the rewards since a line was written, so only the samples tell them.
        outdated = ("reward/",) if "score_columns" in self.settings else ()
        for entry, _ in journal.read(self.path):
            metrics = {name: value for name, value in entry.metrics.items() if not name.startswith(outdated)}
            yield msgspec.structs.replace(entry, metrics=metrics)

    def shards(self, columns: Sequence[str] | None = None) -> Iterator["pa.Table"]:
        """A `pyarrow.Table` for each batch that has rows, with those of `columns` that the run has."""
        return (self.shard(entry.number, columns) for entry in self.entries() if entry.rows)

    def shard(self, number: int, columns: Sequence[str] | None = None) -> "pa.Table":
        """The rows of one batch."""
        with layout.open_shard(self.path, number) as file:
            return read_table(file, columns)


def cells_of(shard: "pa.Table", name: str) -> list[object]:
    """A column's values, parsed where they are stored as JSON text."""
    described = json.loads(shard.schema.metadata[b"tailrace"])["columns"]
    values = shard[name].to_pylist()
    return list(map(json.loads, values) if {"name": name, "kind": "json"} in described else values)


def check_shard(folder: Path, entry: Entry) -> None:
    """Refuse a shard that is cut short, or has other rows than its entry says. Only its footer is read."""
    if not entry.rows:
        return
    import pyarrow as pa
    import pyarrow.parquet as pq

    with layout.open_shard(folder, entry.number) as file:
        try:
            rows = pq.read_metadata(file).num_rows
        except (OSError, pa.ArrowException) as error:
            raise FormatError(f"{folder} is damaged: cannot read {file.name}: {error}") from None
    if rows != entry.rows:
        raise FormatError(f"{folder} is damaged: {file.name} has {rows} rows, not {entry.rows}")


def read_table(file: BinaryIO, columns: Sequence[str] | None = None) -> "pa.Table":
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        source = pq.ParquetFile(file, page_checksum_verification=True)
        chosen = None if columns is None else [name for name in columns if name in source.schema_arrow.names]
        return source.read(chosen, use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise FormatError(f"cannot read {file.name}: {error}") from None
