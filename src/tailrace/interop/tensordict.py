"""Batches to and from TensorDicts with jagged nested tensors, as verl's trainer holds them.

`from_tensordict(to_tensordict(batch))` equals `batch`, and tensors are shared, not copied.
"""

import reprlib
from typing import Any

from torch import Tensor

from tailrace.batch import Batch, Ragged
from tailrace.errors import InputError
from tailrace.interop import _foreign
from tailrace.interop._foreign import ID, OURS, SEQUENCES

__all__ = ["from_tensordict", "to_tensordict"]

_INFO = OURS + "info."  # before a key of `info` that is also a column's name
_EMPTY = OURS + "empty."  # before the name of no cells at all, which a NonTensorStack cannot hold
_DIM = "tensordict.ragged_dim."  # in `info`, for a tensor that was ragged along a later dimension


def to_tensordict(batch: Batch) -> Any:
    """Ragged columns become jagged tensors, cells and ids NonTensorStacks, and `info` NonTensorData."""
    _foreign.check_exportable(batch)
    td = _foreign.peer("tensordict")

    entries = {}

    def stack(name: str, cells: Any) -> None:
        if len(cells):
            entries[name] = td.NonTensorStack(*(td.NonTensorData(cell) for cell in cells))
        else:
            entries[_EMPTY + name] = td.NonTensorData(None)

    stack(ID, batch.ids)
    offsets: dict[Any, Tensor] = {}
    for name, column in batch.items():
        if isinstance(column, Ragged):
            entries[name] = _foreign.to_jagged(column, batch.info.get(_DIM + name, 1), offsets)
            if column.counts is not None:
                stack(SEQUENCES + name, _foreign.sequence_lengths(column))
        elif isinstance(column, list):
            stack(name, column)
        else:
            entries[name] = column
    for key, value in batch.info.items():
        if not isinstance(key, str):
            raise InputError(f"a TensorDict's keys are strings, but info has the key {key!r}")
        entries[_INFO + key if key in batch else key] = td.NonTensorData(value)
    return td.TensorDict(entries, batch_size=[len(batch)])


def from_tensordict(tensordict: Any) -> Batch:
    """Undo `to_tensordict`, or read any flat TensorDict with one batch dimension."""
    td = _foreign.peer("tensordict")
    if not isinstance(tensordict, td.TensorDictBase):
        raise InputError(f"a TensorDict is needed, not {reprlib.repr(tensordict)}")
    if tensordict.batch_dims != 1:
        raise InputError(f"batch_size must have one dimension, not be {list(tensordict.batch_size)}")
    columns: dict[str, Any] = {}
    info = {}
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
    own = {name: columns.pop(name) for name in list(columns) if name.startswith(OURS)}
    for name, column in columns.items():
        if isinstance(column, Ragged) and SEQUENCES + name in own:
            columns[name] = _foreign.from_sequence_lengths(column.values, own[SEQUENCES + name])
    return _foreign.as_batch(columns, own.get(ID), info, tensordict.batch_size[0])
