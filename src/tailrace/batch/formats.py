"""The bytes and JSON formats: one description of a batch, with its data in raw buffers or inline.

Reading trusts nothing: what is truncated, damaged or too new is a FormatError, and no claim in a description
allocates more than a small multiple of the input. docs/formats.md gives the layouts.
"""

import struct
import zlib
from collections.abc import Sequence
from typing import TypeVar

import msgspec
import numpy as np
import torch
from torch import Tensor

from tailrace._dynamic import Cell, Json
from tailrace.batch.cells import BytesLike, Reader, Writer, is_unicode, reading, writing
from tailrace.batch.columns import Column, Parts, share_offsets
from tailrace.batch.ids import Ids
from tailrace.batch.indices import as_ints, as_offsets, has_repeats
from tailrace.batch.ragged import Ragged, unchecked_ragged
from tailrace.batch.tensors import Bytes
from tailrace.errors import FormatError

VERSION = 1
MAGIC = b"tailrace"
_PREFIX = struct.Struct("<8sIIQQ")  # magic, version, checksum, number of buffers, size of the header
_ALIGNMENT = 64


class _Tensor(msgspec.Struct, tag="tensor"):
    values: list[Json]


class _Ragged(msgspec.Struct, tag="ragged", omit_defaults=True):
    values: list[Json]
    lengths: list[Json] | str  # or the name of an earlier column with the same lengths
    counts: list[Json] | None = None


class _Cells(msgspec.Struct, tag="cells", omit_defaults=True):
    cells: list[Json] | int  # or the buffer that holds them, as the JSON of another _Cells
    rows: list[Json] | None = None  # which of the cells each row has, where rows share cells
    shared: list[Json] = []


class Versioned(msgspec.Struct):
    version: int


class _Description(Versioned):
    ids: _Ragged | list[str]
    columns: dict[str, _Tensor | _Ragged | _Cells]
    info: _Cells


_V = TypeVar("_V", bound=Versioned)


def parse(text: str | bytes | memoryview, kind: type[_V]) -> _V:
    """The version is read first, since a newer one may have any shape."""
    _check_version(msgspec.json.decode(text, type=Versioned).version)
    return msgspec.json.decode(text, type=kind)


def _check_version(version: int) -> None:
    if version != VERSION:
        advice = ": upgrade tailrace" if version > VERSION else ""
        found = f"its format is version {version}"
        raise FormatError(f"{found}, and this release reads version {VERSION}{advice}")


def check_rows(parts: Parts) -> Parts:
    if not isinstance(parts.info, dict):
        raise FormatError("its info is not a dict")
    for name, column in parts.columns.items():
        if len(column) != len(parts.ids):
            raise FormatError(f"column {name!r} has {len(column)} rows, but there are {len(parts.ids)} ids")
    return parts._replace(columns=share_offsets(parts.columns))


def from_json(text: str | bytes, what: str = "this JSON as a batch") -> Parts:
    with reading(what):
        return _build(text, [])


def to_pieces(parts: Parts) -> list[bytes | memoryview]:
    """The bytes format, in pieces to be joined or written."""
    buffers: list[Bytes] = []
    header = to_json(parts, buffers)
    body: list[bytes | memoryview] = [struct.pack(f"<{len(buffers)}Q", *map(len, buffers)), header]
    end = _PREFIX.size + sum(map(len, body))
    for buffer in buffers:
        body += [bytes(-end % _ALIGNMENT), buffer.data]
        end += -end % _ALIGNMENT + len(buffer)
    return [_PREFIX.pack(MAGIC, VERSION, _checksum(body), len(buffers), len(header)), *body]


def from_bytes(data: BytesLike, what: str = "these bytes as a batch") -> Parts:
    with reading(what):
        view = memoryview(data).cast("B")
        end = 0
        pieces = []

        def read(size: int) -> memoryview:
            nonlocal end
            end += size
            if end > len(view):
                raise FormatError(f"truncated: {end} bytes or more are needed, but {len(view)} are there")
            pieces.append(view[end - size : end])
            return pieces[-1]

        if not MAGIC.startswith(view[: len(MAGIC)]):
            raise FormatError(f"the start is {bytes(view[:8])!r}, not {MAGIC!r}")
        _, version, checksum, count, header_size = _PREFIX.unpack(read(_PREFIX.size))
        _check_version(version)
        sizes, header = read(8 * count), read(header_size)
        buffers = []
        for (size,) in struct.iter_unpack("<Q", sizes):
            read(-end % _ALIGNMENT)
            buffers.append(read(size))
        if end < len(view):
            raise FormatError(f"{len(view) - end} bytes follow its end")
        if _checksum(pieces[1:]) != checksum:
            raise FormatError("corrupt: the checksum does not match")
        return _build(header, buffers)


def _checksum(pieces: Sequence[bytes | memoryview]) -> int:
    """A CRC-32 in which each whole 4 KiB of a piece stands as the sum of its words: as fast as memory."""
    checksum = 0
    for piece in pieces:
        whole = len(piece) - len(piece) % 4096
        if whole:
            checksum = zlib.crc32(np.frombuffer(piece[:whole], "<u8").reshape(-1, 512).sum(1).data, checksum)
        checksum = zlib.crc32(piece[whole:], checksum)
    return checksum


def to_json(parts: Parts, buffers: list[Bytes] | None = None) -> bytes:
    """The JSON format. Given `buffers`, the header of the bytes format: the data is then appended to them."""
    writer = Writer(buffers)
    columns: dict[str, _Tensor | _Ragged | _Cells] = {}
    owners: dict[int, str] = {}  # the first column with each array of offsets
    for name, column in parts.columns.items():
        with writing(f"column {name!r}"):
            name.encode()  # refuses a name that UTF-8 cannot hold
            if isinstance(column, Tensor):
                columns[name] = _Tensor(writer.tensor(column))
            elif isinstance(column, Ragged):
                owner = owners.setdefault(id(column.offsets), name) if column.counts is None else name
                columns[name] = _describe_ragged(column, writer, None if owner == name else owner)
            else:
                cells = _describe_cells(column, buffers)
                if buffers is not None:  # cells are payload, and the header stays small
                    buffers.append(np.frombuffer(msgspec.json.encode(cells), np.uint8))
                    cells = _Cells(len(buffers) - 1)
                columns[name] = cells
    with writing("info"):
        info = _describe_cells([parts.info], buffers)
    ids = list(parts.ids) if buffers is None else _describe_ragged(parts.ids.packed, writer, None)
    return msgspec.json.encode(_Description(VERSION, ids, columns, info))


def _describe_ragged(ragged: Ragged, writer: Writer, owner: str | None) -> _Ragged:
    counts = None if ragged.counts is None else writer.tensor(torch.from_numpy(ragged.counts))
    lengths = writer.tensor(torch.from_numpy(ragged.sequences.lengths)) if owner is None else owner
    return _Ragged(writer.tensor(ragged.values), lengths, counts)


def _describe_cells(cells: list[Cell], buffers: list[Bytes] | None) -> _Cells:
    shared: list[Json] = []
    writer = Writer(buffers, shared)
    rows = None
    addresses = np.fromiter(map(id, cells), np.int64, len(cells))
    if has_repeats(addresses):
        _, firsts, which = np.unique(addresses, return_index=True, return_inverse=True)
        kept = np.sort(firsts)  # in the order of the rows, so that the output does not depend on addresses
        rows = writer.tensor(torch.from_numpy(np.searchsorted(kept, firsts)[which]))
        cells = [cells[row] for row in kept.tolist()]
    is_ascii = set(map(type, cells)) == {str} and all(map(str.isascii, cells))  # the usual case, and quick
    if is_ascii or all(cell is None or (type(cell) is str and is_unicode(cell)) for cell in cells):
        return _Cells(cells, rows)
    return _Cells([writer.cell(cell) for cell in cells], rows, shared)


def _build(header: str | bytes | memoryview, buffers: Sequence[memoryview]) -> Parts:
    description = parse(header, _Description)
    reader = Reader(buffers)
    columns: dict[str, Column] = {}
    for name, node in description.columns.items():
        if isinstance(node, _Tensor):
            columns[name] = reader.tensor(node.values)
        elif isinstance(node, _Ragged):
            columns[name] = _build_ragged(node, reader, columns)
        else:
            columns[name] = _build_cells(node, reader)
    if isinstance(description.ids, list):
        ids = Ids.of(description.ids)
    else:
        ids = Ids.from_utf8(_build_ragged(description.ids, reader, {}))
    (info,) = _build_cells(description.info, reader)
    return check_rows(Parts(columns, ids, info))


def _build_ragged(node: _Ragged, reader: Reader, earlier: dict[str, Column]) -> Ragged:
    values = reader.tensor(node.values)
    if not isinstance(node.lengths, str):
        ragged = unchecked_ragged(values, as_offsets("lengths", reader.tensor(node.lengths), len(values)))
        return ragged if node.counts is None else Ragged.from_lengths(ragged, reader.tensor(node.counts))
    owner = earlier.get(node.lengths)
    if not isinstance(owner, Ragged):
        raise FormatError(f"there is no ragged column {node.lengths!r} to take lengths from")
    return owner.with_values(values)


def _build_cells(node: _Cells, reader: Reader) -> list[Cell]:
    if isinstance(node.cells, int):
        node = msgspec.json.decode(reader.raw(node.cells).data, type=_Cells)
    if isinstance(node.cells, int):
        raise FormatError("a buffer of cells points to another")
    reader.share(node.shared)
    cells = node.cells
    if not {list, dict}.isdisjoint(map(type, cells)):
        cells = [reader.cell(tree) for tree in cells]
    if node.rows is None:
        return cells
    rows = as_ints("rows", reader.tensor(node.rows))
    return list(map(cells.__getitem__, rows.tolist()))
