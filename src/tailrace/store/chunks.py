"""The payload of one put, laid out so that reading some of its rows costs only those rows.

A chunk is the size of its header, the header, and the data that the header's spans point into. Cells are lines of
JSON, as in the batch formats. Chunks never reach a file, so this layout may change with any release.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, cast

import msgspec
import numpy as np
import torch
from torch import Tensor

from tailrace._checks import some
from tailrace.batch import Batch, Ragged, cells, columns, tensors
from tailrace.batch.columns import Column
from tailrace.batch.ids import Ids
from tailrace.batch.ragged import sequence_lengths, unchecked_ragged
from tailrace.batch.tensors import Bytes
from tailrace.errors import FormatError, InputError, StoreError
from tailrace.store import messages as m
from tailrace.store.link import Received
from tailrace.store.messages import CHUNK, POSITION, Ints, Kind

Span = tuple[int, int]
_ALIGNMENT = 16
_HEADER = msgspec.msgpack.Decoder(dict[str, tuple[Kind, int, list[Span]]])  # kind, count of values, parts
_LINES_OUT, _LINES_IN = msgspec.json.Encoder(), msgspec.json.Decoder()
_SMALLEST_VIEW = 2**20  # a smaller result is copied, so that it does not keep a large chunk alive


class ChunkWriter(cells.Writer):
    """A batch as the `pieces` of a chunk, which are views of its memory, and the `put` that tells the ledger."""

    def __init__(self, batch: Batch, partition: str) -> None:
        super().__init__([], [])
        self.pieces: list[bytes | memoryview] = []
        self.lengths: dict[str, Ints | None] = {}
        self._end = 0
        self._offsets: dict[int, tuple[Span, Ints]] = {}  # by identity: shared offsets are written once
        header, sizes = {}, np.empty((len(batch), len(batch.columns), 2), np.int64)
        for number, (name, column) in enumerate(batch.items()):
            with cells.writing(f"column {name!r}"):
                name.encode()  # refuses a name that UTF-8 cannot hold
                header[name] = self._column(column, sizes[:, number])
            self.lengths[name] = sizes[:, number, 0] if isinstance(column, Ragged) else None
        kinds = {name: kind for name, (kind, _, _) in header.items()}
        self.put = m.Put(partition, list(batch.ids), kinds, sizes.tobytes())
        text = msgspec.msgpack.encode(header)
        self.pieces.insert(0, len(text).to_bytes(8, "little") + text + bytes(-(8 + len(text)) % _ALIGNMENT))

    def raw(self, data: Any) -> Span:
        view = memoryview(data).cast("B") if len(data) else b""
        if padding := -self._end % _ALIGNMENT:
            self.pieces.append(bytes(padding))
        self.pieces.append(view)
        self._end += padding + len(view)
        return self._end - len(view), self._end

    def _column(self, column: Column, sizes: Ints) -> tuple[Kind, int, list[Span]]:
        if isinstance(column, list):
            start = self._end
            count, spans = self._cells(column)
            sizes[:] = m.NO_LENGTH, math.ceil((self._end - start) / max(len(column), 1))
            return Kind("cells"), count, spans
        values = column if isinstance(column, Tensor) else column.values
        dtype, (count, *trailing), span = self.tensor(values)
        width, spans = math.prod(trailing) * values.itemsize, [span]
        if isinstance(column, Tensor):
            sizes[:] = m.NO_LENGTH, width
            return Kind("tensor", dtype, tuple(trailing)), count, spans
        if id(column.offsets) not in self._offsets:
            self._offsets[id(column.offsets)] = self._ints(column.offsets), column.lengths
        span, lengths = self._offsets[id(column.offsets)]
        sizes[:, 0], sizes[:, 1] = lengths, lengths * width
        spans.append(span)
        if (inner := sequence_lengths(column)) is not None:
            spans += self._ints(inner.values.numpy()), self._ints(inner.offsets)
        return Kind("ragged" if inner is None else "nested", dtype, tuple(trailing)), count, spans

    def _cells(self, column: list[object]) -> tuple[int, list[Span]]:
        """A line for each distinct cell, then one for each large value inside them."""
        distinct = dict(zip(map(id, column), column, strict=True))
        trees = list(distinct.values())
        self.shared, self._numbers = [], {}
        if not (set(map(type, trees)) == {str} and all(map(str.isascii, cast(list[str], trees)))):
            trees = [self.cell(cell) for cell in trees]
        text = _LINES_OUT.encode_lines(trees + self.shared)
        (ends,) = (np.frombuffer(b"\n" + text, np.uint8) == ord("\n")).nonzero()
        spans = [self.raw(text), self._ints(ends)]
        if len(distinct) < len(column):
            lines = dict(zip(distinct, range(len(distinct)), strict=True))
            spans.append(self._ints(np.array([lines[id(cell)] for cell in column])))
        return len(trees), spans

    def _ints(self, numbers: Ints) -> Span:
        return self.raw(np.ascontiguousarray(numbers, np.int64))


class ChunkReader(cells.Reader):
    """Nothing that it returns shares memory with the store, or with another reader."""

    def __init__(self, payload: bytes | memoryview) -> None:
        super().__init__()
        view = memoryview(payload)
        end = 8 + int.from_bytes(view[:8], "little")
        self._header = _HEADER.decode(view[8:end])
        self._data: Bytes = np.frombuffer(view[end + -end % _ALIGNMENT :], np.uint8)
        self._checked: dict[tuple[Span, int], Ints] = {}

    def read(self, name: str, rows: Ints, *, own: bool) -> Column:
        """With `own`, the result may be kept and written to. Otherwise it may be a view."""
        kind, count, spans = self._header[name]
        if kind.form == "cells":
            return self._cells(count, spans, rows)
        raw = self._span(spans[0])
        shape = cells.as_shape([count, *kind.trailing])
        values = tensors.from_raw(raw, cells.as_dtype(kind.dtype), shape)
        column: Tensor | Ragged = values
        if kind.form != "tensor":
            inner = None
            if kind.form == "nested":
                lengths = self._span(spans[2]).view(np.int64).copy()
                inner = unchecked_ragged(torch.from_numpy(lengths), self._offsets(spans[3], len(lengths)))
            column = unchecked_ragged(values, self._offsets(spans[1], count), inner)
        total = count if kind.form == "tensor" else len(column)
        if (run := _as_slice(rows, total)) is None:
            return columns.take(column, rows)
        if len(rows) < total:
            column = column[run]
        size = (column if isinstance(column, Tensor) else column.values).nbytes
        private = self._data.flags.writeable and (size >= _SMALLEST_VIEW or len(self._data) < _SMALLEST_VIEW)
        return columns.concat([column]) if own and not private else column

    def raw(self, data: Span) -> Bytes:
        return self._span(data).copy()

    def tensor(self, parts: Any) -> Tensor:
        dtype, shape, span = parts
        return super().tensor([dtype, shape, tuple(span)])  # a list would be taken for numbers

    def cell(self, tree: object, depth: int = 0) -> object:
        if type(tree) is not dict or "$shared" not in tree:
            return super().cell(tree, depth)
        line = self._first_leaf + tree["$shared"]
        if line not in self._leaves:
            text = self._text[self._ends[line] : self._ends[line + 1]]
            self._leaves[line] = super().cell(_LINES_IN.decode(text.data), cells.MAX_DEPTH)
        return self._leaves[line]

    def _cells(self, count: int, spans: list[Span], rows: Ints) -> list[object]:
        self._text, self._first_leaf = self._span(spans[0]), count
        self._ends = self._offsets(spans[1], len(self._text))
        self._leaves: dict[int, object] = {}
        which = None
        if len(spans) > 2:
            rows, which = np.unique(self._span(spans[2]).view(np.int64)[rows], return_inverse=True)
        if run := _as_slice(rows, len(self._ends) - 1):
            text = self._text[self._ends[run.start] : self._ends[run.stop]]
        else:
            text = tensors.gather_bytes(self._text, self._ends, rows, 1)
        found = _LINES_IN.decode_lines(text.data)
        if len(found) != len(rows):
            raise FormatError(f"there are {len(found)} cells for {len(rows)} rows")
        if not {list, dict}.isdisjoint(map(type, found)):
            found = [self.cell(tree) for tree in found]
        return found if which is None else [found[line] for line in which.tolist()]

    def _span(self, span: Span) -> Bytes:
        start, stop = span
        if not 0 <= start <= stop <= len(self._data):
            raise FormatError(f"bytes {start} to {stop} lie outside its {len(self._data)}")
        return self._data[start:stop]

    def _offsets(self, span: Span, total: int) -> Ints:
        if (span, total) not in self._checked:
            offsets = self._span(span).view(np.int64).copy()
            falls = len(offsets) > 2 and (offsets[1:] < offsets[:-1]).any()
            if offsets[0] or offsets[-1] != total or falls:
                raise FormatError(f"its offsets do not rise from 0 to {total}")
            self._checked[span, total] = offsets
        return self._checked[span, total]


def _as_slice(rows: Ints, total: int) -> slice | None:
    """The rows as a slice, if they follow each other."""
    first, last = int(rows[0]), int(rows[-1])
    is_run = last - first + 1 == len(rows) and (len(rows) < 3 or bool((rows[1:] > rows[:-1]).all()))
    if not is_run:
        first, last = rows.min(), rows.max()
    if first < 0 or last >= total:
        raise FormatError(f"it has {total} rows, not rows {first} to {last}")
    return slice(first, last + 1) if is_run else None


def gather(
    found: m.Found, ids: Ids, payloads: Sequence[Received], only: Sequence[str] | None = None
) -> dict[str, Column]:
    """The columns of a get, or those of them that are in `only`."""
    numbers = {name: number for number, name in enumerate(found.columns) if only is None or name in only}
    if not len(ids):
        return {name: _empty(found.columns[name]) for name in numbers}
    places = m.ints(found.places, len(ids), len(found.columns), 2)
    chunks = _open(found, ids, places, payloads)
    result: dict[str, Column] = {}
    for name, number in numbers.items():
        positions = places[:, number, POSITION]
        with cells.reading(f"column {name!r} from the store"):
            if len(chunks) == 1:
                result[name] = chunks[found.chunks[0]].read(name, positions, own=True)
                continue
            order, runs = _by_chunk(places[:, number, CHUNK])
            parts = [chunks[chunk].read(name, positions[rows], own=len(runs) == 1) for chunk, rows in runs]
        try:
            column = parts[0] if len(parts) == 1 else columns.concat(parts)
        except InputError as error:
            raise InputError(f"column {name!r} was written in different types: {error}") from None
        result[name] = column if (order[1:] > order[:-1]).all() else columns.take(column, order.argsort())
    return result if len(chunks) == len(ids) == 1 else columns.share_offsets(result)


def batches(found: m.Found, payloads: Sequence[Received]) -> Iterator[Batch]:
    """All that was found, though rows differ in their columns: a batch for each chunk and set of rows."""
    ids = Ids.of(found.ids)
    places = m.ints(found.places, len(ids), len(found.columns), 2)
    chunks = _open(found, ids, places, payloads)
    together: dict[tuple[int, bytes], list[tuple[int, str]]] = {}
    for number, name in enumerate(found.columns):
        for chunk, rows in _by_chunk(places[:, number, CHUNK])[1]:
            if chunk:
                together.setdefault((chunk, rows.tobytes()), []).append((number, name))
    for (chunk, key), names in together.items():
        rows, reader = np.frombuffer(key, np.int64), chunks[chunk]
        with cells.reading("rows from the store"):
            read = {name: reader.read(name, places[rows, at, POSITION], own=False) for at, name in names}
        yield Batch(read, ids=ids.take(rows))


def _open(found: m.Found, ids: Ids, places: Ints, payloads: Sequence[Received]) -> dict[int, ChunkReader]:
    if lost := [chunk for chunk, payload in zip(found.chunks, payloads, strict=True) if payload is None]:
        names = list(ids.take(np.flatnonzero(np.isin(places[..., CHUNK], lost).any(axis=1))))
        text = f"rows {some(names)} of partition {found.partition!r} were lost with the node that kept them"
        raise StoreError(text, names)
    with cells.reading("rows from the store"):
        return dict(zip(found.chunks, map(ChunkReader, cast(list[memoryview], payloads)), strict=True))


def _by_chunk(numbers: Ints) -> tuple[Ints, list[tuple[int, Ints]]]:
    """The rows in the order of their chunks, and each chunk with its rows: of [7, 3, 7], 3 has [1], 7 [0, 2]."""
    order = numbers.argsort(kind="stable")
    ordered = numbers[order]
    edges = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(order)]
    return order, [(int(ordered[a]), order[a:b]) for a, b in pairwise(edges) if a < b]


def _empty(kind: Kind) -> Column:
    if kind.form == "cells":
        return []
    values = torch.empty((0, *kind.trailing), dtype=cells.as_dtype(kind.dtype), device="cpu")
    if kind.form == "tensor":
        return values
    return Ragged(values if kind.form == "ragged" else Ragged(values, [0]), [0])
