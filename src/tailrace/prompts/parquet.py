"""Parquet files. They can be decoded only in long runs, so what has been decoded is spooled in small blocks."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

import pyarrow as pa
import pyarrow.parquet as pq

from tailrace._dynamic import Row
from tailrace.errors import InputError
from tailrace.prompts.spool import Spool
from tailrace.prompts.tables import Files
from tailrace.prompts.text import MAX_ROW, opened

BLOCK_BYTES = 64 << 10
READ_BYTES, READ_ROWS = 8 << 20, 4096


class ParquetFiles(Files):
    layout, from_arrow = "parquet", True

    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__(paths)
        self._found = [path.absolute() for path in paths]
        self._stamps: dict[Path, tuple[int, int]] = {}
        columns: dict[str, None] = {}
        for path in self._found:
            with self._parquet(path) as file:
                names = file.schema_arrow.names
                if twice := [name for name in names if names.count(name) > 1]:
                    raise InputError(f"{path}: two columns are named {twice[0]!r}")
                columns |= dict.fromkeys(names)
                self._starts.append(self.size)
                self.size += file.metadata.num_rows
        self.columns = list(columns)
        self._decoded = _Decoded()

    def row(self, row: int) -> Row:
        try:
            cells: Row = self._decoded.row(row, self._decode).to_pylist()[0]
        except InputError:
            raise
        except (ValueError, OverflowError) as error:
            raise InputError(f"a cell has no Python value: {error}") from None
        return cells

    def digest(self, columns: Sequence[str]) -> str:
        digest = hashlib.sha256()
        for path in self._found:
            with opened(path) as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
                self._check_unchanged(path)
        return digest.hexdigest()

    def _decode(self) -> Iterator[tuple[int, bytes]]:
        for path in self._found:
            with self._parquet(path) as file:
                for group in range(file.num_row_groups):
                    about = file.metadata.row_group(group)
                    count = min(READ_ROWS, 1 + READ_BYTES * about.num_rows // max(about.total_byte_size, 1))
                    for rows in file.iter_batches(count, row_groups=[group], use_threads=False):
                        self._check_unchanged(path)
                        yield from _blocks(rows)

    @contextmanager
    def _parquet(self, path: Path) -> Iterator[pq.ParquetFile]:
        with opened(path) as file:
            self._check_unchanged(path)
            try:
                yield pq.ParquetFile(
                    file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                )
            except pa.ArrowException as error:
                raise InputError(f"{path} is not a whole Parquet file: {error}") from None

    def _check_unchanged(self, path: Path) -> None:
        status = path.stat()
        stamp = status.st_size, status.st_mtime_ns
        if self._stamps.setdefault(path, stamp) != stamp:
            raise InputError(f"{path} has changed since it was opened")


class _Decoded:
    """The blocks of rows that have been decoded so far. A forked or unpickled copy begins again."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._owner: int | None = None  # the process whose spool is whole

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Decoded, ()

    def row(self, row: int, decode: Callable[[], Iterator[tuple[int, bytes]]]) -> pa.RecordBatch:
        with self._lock:
            if self._owner != os.getpid():
                self._spool, self._blocks, self._starts = Spool(), decode(), [0]
                self._last: tuple[int, pa.RecordBatch] = (-1, None)  # for reading in order
            self._owner = None  # until the spool and `_starts` agree again
            while row >= self._starts[-1]:
                rows, record = next(self._blocks)
                self._spool.append(record)
                self._starts.append(self._starts[-1] + rows)
            self._owner = os.getpid()
            block = bisect_right(self._starts, row) - 1
            if self._last[0] != block:
                self._last = block, _unpacked(self._spool[block])
            return self._last[1].slice(row - self._starts[block], 1)


def _unpacked(record: bytes) -> pa.RecordBatch:
    size = int.from_bytes(record[:8])
    if size > MAX_ROW:
        raise InputError(f"the row is over the limit of {MAX_ROW:,} bytes")
    return pa.ipc.open_stream(pa.decompress(record[8:], size, "lz4_raw")).read_next_batch()


def _blocks(rows: pa.RecordBatch) -> Iterator[tuple[int, bytes]]:
    """Each block's number of rows, and its record: 8 bytes of size, then compressed Arrow."""
    # Each block would repeat the file's metadata, and a categorical column's whole dictionary.
    arrays = [one.dictionary_decode() if pa.types.is_dictionary(one.type) else one for one in rows.columns]
    rows = pa.RecordBatch.from_arrays(arrays, rows.schema.names)
    step = max(1, BLOCK_BYTES * len(rows) // max(rows.nbytes, 1))
    for start in range(0, len(rows), step):
        block, sink = rows.slice(start, step), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_batch(block)
        data = sink.getvalue()
        yield len(block), len(data).to_bytes(8) + pa.compress(data, "lz4_raw", asbytes=True)
