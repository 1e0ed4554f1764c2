"""Batches to and from TensorDicts with jagged nested tensors, as verl's trainer holds them.

`from_tensordict(to_tensordict(batch))` equals `batch`, and tensors are shared, not copied.
"""

import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from tailrace.batch import Batch, Ragged
from tailrace.errors import InputError
from tailrace.interop import _foreign
from tailrace.interop._foreign import ID, PREFIX, SEQUENCES

if TYPE_CHECKING:
    from tensordict import TensorDict

__all__ = ["from_tensordict", "to_tensordict"]

_INFO = PREFIX + "info."  # before a key of `info` that is also a column's name
_EMPTY = PREFIX + "empty."  # before the name of an empty list of cells, which a NonTensorStack cannot hold
_DIM = "tensordict.ragged_dim."  # in `info`, for a tensor that was ragged along a later dimension


def to_tensordict(batch: Batch) -> "TensorDict":
    """Ragged columns become jagged tensors, cells and ids NonTensorStacks, and `info` NonTensorData."""
    _foreign.check_exportable(batch)
    td = _foreign.require("tensordict")
    entries = {}

    def stack(name: str, cells: Sequence[object]) -> None:
        if len(cells):
            entries[name] = td.NonTensorStack(*(td.NonTensorData(cell) for cell in cells))
        else:
            entries[_EMPTY + name] = td.NonTensorData(None)

    stack(ID, batch.ids)
    offsets: _foreign.KnownOffsets = {}
    for name, column in batch.items():
        if isinstance(column, Ragged):
            entries[name] = _foreign.to_jagged(column, batch.info.get(_DIM + name, 1), offsets)
            if column.counts is not None:
                stack(SEQUENCES + name, _foreign.to_seqlens(column))
        elif isinstance(column, list):
            stack(name, column)
        else:
            entries[name] = column
    for key, value in batch.info.items():
        if not isinstance(key, str):
            raise InputError(f"a TensorDict's keys are strings, but info has the key {key!r}")
        entries[_INFO + key if key in batch else key] = td.NonTensorData(value)
    return td.TensorDict(entries, batch_size=[len(batch)])


def from_tensordict(tensordict: "TensorDict") -> Batch:
    """Undo `to_tensordict`, or read any flat TensorDict with one batch dimension."""
    td = _foreign.require("tensordict")
    if not isinstance(tensordict, td.TensorDictBase):
        raise InputError(f"a TensorDict is needed, not {reprlib.repr(tensordict)}")
    if tensordict.batch_dims != 1:
        raise InputError(f"batch_size must have one dimension, not be {list(tensordict.batch_size)}")
    columns, info = {}, {}
    for name, entry in tensordict.items():
        if isinstance(entry, td.NonTensorStack):
            columns[name] = entry.tolist()
        elif name.startswith(_EMPTY):
            columns[name.removeprefix(_EMPTY)] = []
        elif isinstance(entry, td.NonTensorData):
            info[name.removeprefix(_INFO)] = entry.data
        elif not isinstance(entry, Tensor):
            raise InputError(f"{name!r} is a nested {type(entry).__name__}: call flatten_keys() first")
        elif entry.is_nested:
            columns[name], dim = _foreign.from_jagged(entry)
            info |= {} if dim == 1 else {_DIM + name: dim}
        else:
            columns[name] = entry
    own = {name: columns.pop(name) for name in list(columns) if name.startswith(PREFIX)}
    for name, column in columns.items():
        if isinstance(column, Ragged) and SEQUENCES + name in own:
            columns[name] = _foreign.from_seqlens(column.values, own[SEQUENCES + name])
    return Batch(columns, ids=_foreign.as_ids(own.get(ID), tensordict.batch_size[0]), info=info)
