"""Row numbers, lengths and offsets: read from whatever a user holds, checked, and kept as int64 arrays."""

import reprlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tailrace.errors import InputError

Ints = NDArray[np.int64]
# Integers as a user may give them, or a mask in their place.
Integers = Sequence[int | np.generic] | np.ndarray | Tensor


def as_ints(name: str, value: object) -> Ints:
    """A copy of the argument `name`, which must be a flat sequence of integers."""
    array = _as_array(value)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{name} must be a sequence of integers, not {reprlib.repr(value)}")
    return array.astype(np.int64)


def as_offsets(name: str, lengths: object, total: int) -> Ints:
    """The offsets of `lengths`, which must add up to `total`."""
    lengths = as_ints(name, lengths)
    if (lengths < 0).any():
        raise InputError(f"{name} must not be negative, but one is {lengths.min()}")
    offsets = offsets_of(lengths)
    if offsets[-1] != total or offsets.min() < 0:  # a negative offset is an overflow
        raise InputError(f"{name} must add up to {total}, not {sum(lengths.tolist())}")
    return offsets


def as_rows(indices: object, count: int) -> Ints:
    """Row numbers from indices, which may count from the end, or from a mask or a slice."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(count), dtype=np.int64)
    array = _as_array(indices)
    if array.dtype == bool and array.ndim == 1:
        if len(array) != count:
            raise InputError(f"a mask of {len(array)} entries cannot select from {count} rows")
        return np.flatnonzero(array)
    rows = as_ints("indices", array if array.dtype.kind in "iu" else indices)
    for extreme in (array.min(), array.max()) if len(rows) else ():
        as_row(extreme, count)
    rows[rows < 0] += count
    return rows


def as_row(index: object, count: int) -> int:
    row = index.item() if hasattr(index, "item") else index
    if isinstance(row, bool):  # as from `batch[batch["source"] == "math"]`, since a list compares as a whole
        raise InputError(f"{row} is neither a row number nor a mask, which has a bool for each row")
    if not isinstance(row, int):
        raise InputError(f"a row number must be an integer, not {reprlib.repr(index)}")
    if not -count <= row < count:
        raise IndexError(f"row {row} is out of range for {count} rows")
    return row % count


def is_one_index(key: object) -> bool:
    return isinstance(key, int) or getattr(key, "ndim", None) == 0


def has_repeats(numbers: Ints) -> bool:
    ordered = np.sort(numbers)
    return bool((ordered[1:] == ordered[:-1]).any())


def offsets_of(lengths: Ints) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def spread(starts: Ints, lengths: Ints) -> Ints:
    """Every position of the spans: starts [10, 20] and lengths [2, 3] give [10, 11, 20, 21, 22]."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def _as_array(value: object) -> np.ndarray:
    try:
        return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
    except (TypeError, ValueError):
        return np.asarray(None)  # has no dimension, so `as_ints` refuses it
