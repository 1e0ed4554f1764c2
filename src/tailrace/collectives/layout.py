"""What the ranks must know of each other's columns."""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np
import torch

from tailrace.batch import Batch, Ragged
from tailrace.batch.batch import need_batch
from tailrace.batch.columns import Column
from tailrace.batch.indices import Ints
from tailrace.batch.tensors import dtype_name, from_raw
from tailrace.errors import InputError


class ColumnType(msgspec.Struct, array_like=True):
    kind: Literal["cells", "tensor", "ragged", "nested"]
    dtype: str = ""
    shape: tuple[int, ...] = ()  # of a row, or of a token in a Ragged

    def __str__(self) -> str:
        return f"{self.kind} {self.dtype} {list(self.shape)}" if self.dtype else self.kind

    def blank(self, tokens: int = 0) -> Column:
        """A column with one row of zeros, or of None. The row of a Ragged has so many `tokens`."""
        if self.kind == "cells":
            return [None]
        dtype, shape = getattr(torch, self.dtype), [1 if self.kind == "tensor" else tokens, *self.shape]
        zeros = from_raw(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8), dtype, shape)
        if self.kind == "tensor":
            return zeros
        ragged = Ragged.from_lengths(zeros, [tokens])
        return ragged if self.kind == "ragged" else Ragged.from_lengths(ragged, [1])


class Layout(msgspec.Struct, array_like=True):
    rows: int
    columns: dict[str, ColumnType]


def layout_of(batch: Batch) -> Layout:
    columns = {}
    for name, column in need_batch("batch", batch).items():
        if isinstance(column, list):
            columns[name] = ColumnType("cells")
        elif isinstance(column, Ragged):
            dtype, shape = dtype_name(column.dtype), tuple(column.values.shape[1:])
            columns[name] = ColumnType("ragged" if column.counts is None else "nested", dtype, shape)
        else:
            columns[name] = ColumnType("tensor", dtype_name(column.dtype), tuple(column.shape[1:]))
    return Layout(len(batch), columns)


def common_columns(layouts: Sequence[Layout]) -> dict[str, ColumnType]:
    """The columns of the ranks that have rows. As in `Batch.concat`, the other ranks need not agree."""
    filled = [(rank, layout.columns) for rank, layout in enumerate(layouts) if layout.rows]
    if not filled:
        return next((layout.columns for layout in layouts if layout.columns), {})
    first, common = filled[0]
    for rank, columns in filled:
        for name in common | columns:
            if (one := common.get(name, "none")) != (other := columns.get(name, "none")):
                raise InputError(
                    f"the ranks disagree in column {name!r}: rank {first} has {one}, but rank {rank} has {other}"
                )
    return common


def placed(batch: Batch, like: Batch | None = None) -> Batch:
    """Without gradients, and with each column on the device that it has in `like`."""
    devices = {} if like is None else {name: getattr(column, "device", None) for name, column in like.items()}
    columns = {}
    for name, column in batch.items():
        if isinstance(column, Ragged):
            columns[name] = column.with_values(column.values.detach().to(devices.get(name)))
        elif not isinstance(column, list):
            columns[name] = column.detach().to(devices.get(name))
    return batch.with_columns(columns)


def lengths_of(batch: Batch, names: Sequence[str]) -> Ints:
    """Each row's tokens, in these columns together."""
    lengths = np.zeros(len(need_batch("batch", batch)), np.int64)
    for name in names if len(batch) else ():
        if name not in batch or not isinstance(batch[name], Ragged):
            ragged = [name for name, column in batch.items() if isinstance(column, Ragged)]
            raise InputError(f"by must name Ragged columns, which are {ragged}, not {name!r}")
        lengths += batch[name].lengths
    return lengths
