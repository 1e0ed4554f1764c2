"""The Parquet format: an ordinary table for pandas and `datasets`, with metadata to read it back exactly."""

import datetime
import math
from typing import BinaryIO, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from tailrace._dynamic import Cell, Json
from tailrace.batch import cells, formats, tensors
from tailrace.batch.columns import Column, Parts, concat, nbytes
from tailrace.batch.ids import Ids
from tailrace.batch.indices import Ints, offsets_of
from tailrace.batch.ragged import Ragged
from tailrace.errors import FormatError, InputError

_KEY = b"tailrace"
_GROUP_BYTES = 256 << 20
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), bytes: pa.binary()}
_TIMES = {
    datetime.date: pa.date32(),
    datetime.datetime: pa.timestamp("us"),
    datetime.time: pa.time64("us"),
    datetime.timedelta: pa.duration("us"),
}
_LISTS = (pa.ListArray, pa.LargeListArray)
_NATIVE_DEPTH = 8
# A bfloat16 is the upper half of a float32. Such dtypes are widened by a shift, since a cast changes a NaN's bits.
_UPPER_HALF_OF = {torch.bfloat16: torch.float32, torch.float8_e5m2: torch.float16}


class _Column(msgspec.Struct, omit_defaults=True):
    name: str
    kind: Literal["tensor", "ragged", "sequences", "cells", "json"]
    dtype: str = ""
    shape: list[int] = []  # the trailing dimensions


class _Metadata(formats.Versioned):
    columns: list[_Column]  # in the order of the table's columns after `id`
    info: Json


def write(parts: Parts, file: BinaryIO) -> None:
    arrays = {"id": pa.array(parts.ids, pa.string())}
    described = []
    for name, column in parts.columns.items():
        field = name
        while field in arrays or (field != name and field in parts.columns):
            field += "_"
        with cells.writing(f"column {name!r}"):
            name.encode()  # refuses a name that UTF-8 cannot hold
            arrays[field], description = _to_array(name, column)
        described.append(description)
    with cells.writing("info"):
        metadata = _Metadata(formats.VERSION, described, cells.Writer().cell(parts.info))
    table = pa.table(arrays, metadata={_KEY: msgspec.json.encode(metadata)})
    # Parquet's dictionary gets room for every distinct cell, so that a large one that rows share is written once.
    # It gets no more, since the writer hashes a column of floats until the dictionary is full.
    dictionary = 2 * nbytes([column for column in parts.columns.values() if isinstance(column, list)])
    pq.write_table(
        table,
        file,
        compression="zstd",
        row_group_size=max(1, len(table) * _GROUP_BYTES // max(table.nbytes, _GROUP_BYTES)),
        dictionary_pagesize_limit=min(max(dictionary, 1 << 20), 2 * _GROUP_BYTES),
        write_page_checksum=True,
    )


def read(file: BinaryIO, what: str) -> Parts:
    with cells.reading(what):
        try:
            source = pq.ParquetFile(file, page_checksum_verification=True)
            text = (source.schema_arrow.metadata or {}).get(_KEY)
            if text is None:
                raise FormatError("it is Parquet, but Batch.save did not write it")
            metadata = formats.parse(text, _Metadata)
            table = source.read(use_threads=False)
            table.validate(full=True)
        except (OSError, pa.ArrowException) as error:
            raise FormatError(str(error)) from error
        if table.column_names[:1] != ["id"] or table.num_columns != len(metadata.columns) + 1:
            raise FormatError(f"its columns {table.column_names} are not those that were saved")
        columns = {
            column.name: _from_array(column, array)
            for column, array in zip(metadata.columns, table.columns[1:], strict=True)
        }
        ids = Ids.of(table.column(0).to_pylist())
        return formats.check_rows(Parts(columns, ids, cells.Reader().cell(metadata.info)))


def _to_array(name: str, column: Column) -> tuple[pa.Array, _Column]:
    if isinstance(column, list):
        try:
            return pa.array(column, _native_type(column, 0)), _Column(name, "cells")
        except (_NotNative, OverflowError, UnicodeEncodeError):
            distinct = {id(cell): cell for cell in column}
            texts = {key: msgspec.json.encode(cells.Writer().cell(cell)) for key, cell in distinct.items()}
            return pa.array([texts[id(cell)] for cell in column], pa.string()), _Column(name, "json")
    values = column if isinstance(column, Tensor) else column.values
    description = _Column(name, "tensor", tensors.dtype_name(values.dtype), list(values.shape[1:]))
    numbers = _to_numbers(values)
    array = pa.array(numbers.ravel())
    for axis in range(numbers.ndim - 1, 0, -1):
        array = _nest(array, np.arange(math.prod(numbers.shape[:axis]) + 1) * numbers.shape[axis])
    if isinstance(column, Ragged):
        array, description.kind = _nest(array, column.sequences.offsets), "ragged"
        if column.counts is not None:
            array, description.kind = _nest(array, offsets_of(column.counts)), "sequences"
    return array, description


def _from_array(column: _Column, chunks: pa.ChunkedArray) -> Column:
    if column.kind in ("cells", "json"):
        known: dict[str | bytes, str | bytes] = {}
        values = [_share(value, known) for chunk in chunks.chunks for value in chunk.to_pylist()]
        if column.kind == "cells":
            return values
        # Rows share a decoded cell only where `_share` merged their texts, so small equal cells stay apart.
        texts = {id(text): text for text in values}
        decoded = {key: cells.Reader().cell(msgspec.json.decode(text)) for key, text in texts.items()}
        return [decoded[id(text)] for text in values]
    return concat([_from_lists(column, chunk) for chunk in chunks.chunks or [chunks.combine_chunks()]])


def _from_lists(column: _Column, array: pa.Array) -> Column:
    levels = []
    count = len(array)
    for _ in range(("tensor", "ragged", "sequences").index(column.kind)):
        if not isinstance(array, _LISTS) or array.null_count:
            raise FormatError(f"column {column.name!r} does not hold a list in every row")
        levels.append(np.diff(array.offsets.to_numpy()))
        array = array.flatten()
        count = len(array)
    while isinstance(array, _LISTS):
        array = array.flatten()
    if array.null_count:
        raise FormatError(f"column {column.name!r} has missing values")
    shape = [count, *cells.as_shape(column.shape)]
    result: Tensor | Ragged
    result = _from_numbers(array.to_numpy(zero_copy_only=False), cells.as_dtype(column.dtype), shape)
    for lengths in reversed(levels):
        result = Ragged.from_lengths(result, lengths)
    return result


def _nest(array: pa.Array, offsets: Ints) -> pa.Array:
    if offsets[-1] < 2**31:
        return pa.ListArray.from_arrays(offsets.astype(np.int32), array)
    return pa.LargeListArray.from_arrays(offsets, array)


def _stored_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype itself if Parquet has it; else a wider float, the parts of a complex number, or bytes."""
    if dtype.is_complex:
        return dtype.to_real()
    if tensors.is_integral(dtype) or dtype in (torch.float16, torch.float64):
        return dtype
    if dtype in _UPPER_HALF_OF:
        return _UPPER_HALF_OF[dtype]
    return torch.float32 if tensors.has_nan(dtype) else torch.uint8


def _to_numbers(tensor: Tensor) -> np.ndarray:
    if tensor.is_meta:
        raise InputError("a tensor on the meta device has no data")
    stored = _stored_dtype(tensor.dtype)
    if tensor.dtype in _UPPER_HALF_OF:
        wide = tensors.to_raw(tensor).view(f"u{tensor.itemsize}").astype(f"u{stored.itemsize}")
        wide <<= 8 * tensor.itemsize
        return wide.view(tensors.dtype_name(stored)).reshape(tensor.shape)
    if stored.itemsize > tensor.itemsize:
        return tensor.to(stored).numpy(force=True)
    parts = [tensor.itemsize // stored.itemsize] if stored != tensor.dtype else []
    return tensors.to_raw(tensor).view(tensors.dtype_name(stored)).reshape([*tensor.shape, *parts])


def _from_numbers(numbers: np.ndarray, dtype: torch.dtype, shape: list[int]) -> Tensor:
    stored = _stored_dtype(dtype)
    if numbers.dtype != tensors.dtype_name(stored):
        raise FormatError(f"{dtype} is stored as {stored}, not as {numbers.dtype}")
    if dtype in _UPPER_HALF_OF:
        numbers = numbers.view(f"u{dtype.itemsize}")[1::2]
    elif stored.itemsize > dtype.itemsize:
        return torch.tensor(numbers).to(dtype).reshape(shape)
    if numbers.nbytes != math.prod(shape) * dtype.itemsize:
        raise FormatError(f"{numbers.size} values do not fill the shape {shape}")
    return tensors.from_raw(numbers.ravel().view(np.uint8), dtype, shape)


class _NotNative(Exception):
    """Arrow would not give these cells back exactly."""


def _native_type(values: list[Cell], depth: int) -> pa.DataType:
    """The Arrow type that gives these cells back exactly. Raises `_NotNative` if there is none."""
    values = [value for value in values if value is not None]
    kinds = set(map(type, values))
    if not kinds:
        return pa.null()
    kind = kinds.pop()
    if kinds or depth > _NATIVE_DEPTH:
        raise _NotNative
    if kind in _SCALARS:
        return _SCALARS[kind]
    if kind in _TIMES and all(map(_is_plain_time, values)):
        return _TIMES[kind]
    if kind is list:
        return pa.list_(_native_type([item for value in values for item in value], depth + 1))
    keys = list(values[0]) if kind is dict else []
    if not keys or any(type(key) is not str for key in keys) or any(list(value) != keys for value in values):
        raise _NotNative
    return pa.struct([(key, _native_type([value[key] for value in values], depth + 1)) for key in keys])


def _is_plain_time(value: object) -> bool:
    if isinstance(value, datetime.timedelta):
        return abs(value // value.resolution) < 2**63
    return not getattr(value, "tzinfo", None) and not getattr(value, "fold", 0)


def _share(value: Cell, known: dict[str | bytes, str | bytes]) -> Cell:
    """Hold equal large strings and bytes once, as they were before Arrow gave each row its own."""
    if isinstance(value, str | bytes):
        return known.setdefault(value, value) if len(value) >= cells.LARGE else value
    if isinstance(value, dict):
        return {key: _share(item, known) for key, item in value.items()}
    if isinstance(value, list):
        return [_share(item, known) for item in value]
    return value
