"""What the ranks must know of each other's columns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tailrace.batch import Batch, Ragged
from tailrace.batch.batch import need_batch
from tailrace.batch.indices import Ints
from tailrace.batch.tensors import dtype_name, from_raw
from tailrace.errors import InputError

Layout = dict[str, list[Any]]  # each column's kind, and unless it holds cells its dtype and trailing shape


def layout_of(batch: Batch) -> tuple[int, Layout]:
    """The batch's number of rows, and its layout."""
    layout: Layout = {}
    for name, column in need_batch("batch", batch).items():
        if isinstance(column, list):
            layout[name] = ["cells"]
        elif isinstance(column, Ragged):
            kind = "ragged" if column.counts is None else "nested"
            layout[name] = [kind, dtype_name(column.dtype), list(column.values.shape[1:])]
        else:
            layout[name] = ["tensor", dtype_name(column.dtype), list(column.shape[1:])]
    return len(batch), layout


def common_layout(layouts: Sequence[tuple[int, Layout]]) -> Layout:
    """The layout of the ranks that have rows. As in `Batch.concat`, the others need not agree."""
    filled = [(rank, layout) for rank, (rows, layout) in enumerate(layouts) if rows]
    if not filled:
        return next((layout for _, layout in layouts if layout), {})
    first, common = filled[0]
    for rank, layout in filled:
        if layout != common:
            name = next(name for name in common | layout if common.get(name) != layout.get(name))
            one, other = (" ".join(map(str, side.get(name, ["none"]))) for side in (common, layout))
            raise InputError(
                f"the ranks disagree in column {name!r}: rank {first} has {one}, but rank {rank} has {other}"
            )
    return common


def blank(layout: Layout, lengths: Mapping[str, int]) -> dict[str, Any]:
    """Columns with one row of zeros, or of None. A Ragged has as many as `lengths` says, or else none."""
    columns: dict[str, Any] = {}
    for name, (kind, *form) in layout.items():
        if kind == "cells":
            columns[name] = [None]
            continue
        dtype, shape = getattr(torch, form[0]), [1 if kind == "tensor" else lengths.get(name, 0), *form[1]]
        column: Any = from_raw(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8), dtype, shape)
        for _ in range(["tensor", "ragged", "nested"].index(kind)):
            column = Ragged.from_lengths(column, [len(column)])
        columns[name] = column
    return columns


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
