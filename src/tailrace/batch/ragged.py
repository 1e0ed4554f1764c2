"""Rows of different lengths, held as one tensor and the offsets of the rows in it."""

import reprlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor

from tailrace._checks import one_of, whole_number
from tailrace.batch import tensors
from tailrace.batch.indices import (
    Integers,
    Ints,
    as_ints,
    as_offsets,
    as_row,
    as_rows,
    is_one_index,
    offsets_of,
)
from tailrace.batch.tensors import Dense
from tailrace.errors import InputError


class Ragged:
    """Rows of different lengths, without padding: row i is `values[offsets[i] : offsets[i + 1]]`.

    >>> tokens = Ragged(torch.tensor([10, 11, 12, 20, 21]), [0, 3, 5])
    >>> tokens[1], tokens[:, 1:].tolist(), tokens.sum()
    (tensor([20, 21]), [[11, 12], [21]], tensor([33, 41]))

    Where the constructor's `values` is itself a Ragged, the offsets count its rows, and each new row is a
    list of sequences. `values`, `offsets` and `lengths` count elements all the same.
    """

    __slots__ = ("_inner", "_offsets", "_values")
    _values: Tensor
    _offsets: Ints  # starts at 0 and ends at len(_values)
    _inner: "Ragged | None"  # for rows that are lists, like [[1, 2], [3]]: their sequences' lengths, [2, 1]

    def __init__(self, values: "Dense | Ragged", offsets: Integers) -> None:
        values = values if isinstance(values, Ragged) else tensors.as_tensor("values", values)
        edges = as_ints("offsets", offsets)
        rising = len(edges) and edges[0] == 0 and (edges[1:] >= edges[:-1]).all()
        if not rising or edges[-1] != len(values):
            raise InputError(f"offsets must rise from 0 to {len(values)}, not {reprlib.repr(edges.tolist())}")
        self._inner = None
        if isinstance(values, Ragged):
            need_flat("grouping rows into lists", values)
            self._inner = self._new(torch.from_numpy(values.lengths), edges)
            edges, values = values.offsets[edges], values.values
        edges.setflags(write=False)
        self._values, self._offsets = values, edges

    @staticmethod
    def _new(values: Tensor, offsets: Ints, inner: "Ragged | None" = None) -> "Ragged":
        """Skip the checks, for parts that are known to fit."""
        ragged = object.__new__(Ragged)
        offsets.setflags(write=False)
        ragged._values, ragged._offsets, ragged._inner = values, offsets, inner
        return ragged

    @staticmethod
    def from_lengths(values: "Dense | Ragged", lengths: Integers) -> "Ragged":
        """Rows of these lengths over `values`, without a copy."""
        values = values if isinstance(values, Ragged) else tensors.as_tensor("values", values)
        return Ragged(values, as_offsets("lengths", lengths, len(values)))

    @staticmethod
    def from_list(rows: Iterable[Sequence[object] | Dense], *, dtype: torch.dtype | None = None) -> "Ragged":
        """Pack rows that are each a tensor, an array or a list of numbers, or each a list of those."""
        rows = list(rows)
        nested = any(isinstance(row, list | tuple) and row and tensors.is_sequence(row[0]) for row in rows)
        if nested and not all(isinstance(row, list | tuple) for row in rows):
            raise InputError("either every row is a list of sequences, or none is")
        sequences: list[Any] = list(chain.from_iterable(rows)) if nested else rows
        flat = Ragged.from_lengths(tensors.pack(sequences, dtype), [len(sequence) for sequence in sequences])
        return Ragged.from_lengths(flat, [len(row) for row in rows]) if nested else flat

    @staticmethod
    def from_padded(padded: Dense, mask: Dense) -> "Ragged":
        """Keep the entries of `padded[row, position]` where `mask` is true, whichever side is padded."""
        padded, mask = tensors.as_tensor("padded", padded), tensors.as_tensor("mask", mask)
        if mask.ndim != 2 or mask.shape != padded.shape[:2]:
            raise InputError(f"a mask of shape {[*mask.shape]} does not fit the shape {[*padded.shape]}")
        keep = mask.bool().numpy(force=True)
        values = tensors.take(padded.flatten(0, 1), np.flatnonzero(keep))
        return Ragged._new(values, offsets_of(keep.sum(axis=1)))

    @staticmethod
    def concat(parts: Iterable["Ragged"]) -> "Ragged":
        """The rows of all parts, one part after another."""
        parts = list(parts)
        if not parts or not all(isinstance(part, Ragged) for part in parts):
            raise InputError(f"concat needs one or more Raggeds, not {reprlib.repr(parts)}")
        inners = [part._inner for part in parts if part._inner is not None]
        if 0 < len(inners) < len(parts):
            raise InputError("cannot concatenate rows of one sequence with rows that are lists of sequences")
        offsets = offsets_of(np.concatenate([part.lengths for part in parts]))
        values = tensors.concat([part._values for part in parts])
        return Ragged._new(values, offsets, Ragged.concat(inners) if inners else None)

    @property
    def values(self) -> Tensor:
        """The elements of all rows, one row after another."""
        return self._values

    @property
    def offsets(self) -> Ints:
        """Where each row starts in `values`, and where the last ends. Read-only."""
        return self._offsets

    @property
    def lengths(self) -> Ints:
        """How many elements each row has."""
        return self._offsets[1:] - self._offsets[:-1]

    @property
    def counts(self) -> Ints | None:
        """How many sequences each row has, or None where rows are not lists of sequences."""
        return None if self._inner is None else self._inner.lengths

    @property
    def sequences(self) -> "Ragged":
        """The same values with a row for each sequence."""
        inner = self._inner
        return self if inner is None else self._new(self._values, offsets_of(inner.values.numpy()))

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device

    @property
    def nbytes(self) -> int:
        """The memory that values and offsets hold."""
        return self._values.nbytes + self._offsets.nbytes + (0 if self._inner is None else self._inner.nbytes)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    @overload
    def __getitem__(self, key: int) -> Any: ...  # a tensor, or a list of tensors
    @overload
    def __getitem__(self, key: slice | tuple[slice, slice] | Integers) -> "Ragged": ...
    def __getitem__(self, key: int | slice | tuple[slice, slice] | Integers) -> object:
        """A row, a view of a run of rows, a copy of any other rows, or with `[:, a:b]` a part of each row."""
        if is_one_index(key):
            row = as_row(key, len(self))
            values = self._values[self._offsets[row] : self._offsets[row + 1]]
            return values if self._inner is None else list(values.split_with_sizes(self._inner[row].tolist()))
        if isinstance(key, slice) and key.step in (None, 1):
            start, stop, _ = key.indices(len(self))
            offsets = self._offsets[start : max(start, stop) + 1]
            inner = None if self._inner is None else self._inner[key]
            return self._new(self._values[offsets[0] : offsets[-1]], offsets - offsets[0], inner)
        if isinstance(key, tuple):
            if len(key) != 2 or not isinstance(key[0], slice) or not isinstance(key[1], slice) or key[1].step:
                raise InputError(f"two indices must be slices, as in [:, 1:-1], not {key!r}")
            return self[key[0]]._trim(key[1].start, key[1].stop)
        return take_rows(self, as_rows(key, len(self)))

    def take(self, indices: Integers | slice) -> "Ragged":
        """A copy of the rows that `indices`, or a mask, selects."""
        return take_rows(self, as_rows(indices, len(self)))

    def split(self, sizes: Integers) -> list["Ragged"]:
        """Views of consecutive runs of rows, `sizes[i]` in each."""
        return split_at(self, as_offsets("sizes", sizes, len(self)))

    def join(self, *others: "Ragged") -> "Ragged":
        """Each row followed by the same row of the others, as a prompt by its response."""
        parts = [self, *others]
        stacked = Ragged.concat(parts)
        if any(len(part) != len(self) for part in others):
            raise InputError(f"joined Raggeds must have as many rows, not {[len(part) for part in parts]}")
        mixed = take_rows(stacked, np.arange(len(stacked)).reshape(len(parts), len(self)).T.ravel())
        # Rows alternate between the parts now, so dropping the offsets between them joins them.
        if (inner := mixed._inner) is not None:
            inner = Ragged(inner.values, inner.offsets[:: len(parts)])
        return self._new(mixed.values, mixed.offsets[:: len(parts)].copy(), inner)

    def sum(self) -> Tensor:
        """Each row's sum, with its gradient. Flags and integers give int64, and an empty row gives 0."""
        inexact = self.dtype.is_floating_point or self.dtype.is_complex
        return self._sums().to(self.dtype if inexact else torch.int64)

    def mean(self) -> Tensor:
        """Each row's mean, with its gradient. Flags and integers give floats, and an empty row gives 0."""
        sums = self._sums()
        lengths = torch.from_numpy(np.maximum(self.lengths, 1)).to(self.device)
        means = sums / lengths.view(-1, *[1] * (sums.ndim - 1))
        return means if sums.dtype == torch.int64 else means.to(self.dtype)

    def _sums(self) -> Tensor:
        """Each row's sum in a wide dtype: added one by one in bfloat16, ones would reach 256 at most."""
        dtype = torch.complex128 if self.dtype.is_complex else torch.int64
        if self.dtype.is_floating_point:
            dtype = torch.float32 if self.device.type == "mps" else torch.float64
        rows = torch.from_numpy(np.repeat(np.arange(len(self)), self.lengths)).to(self.device)
        sums = self._values.new_zeros(len(self), *self._values.shape[1:], dtype=dtype)
        return sums.index_add(0, rows, self._values.to(dtype))

    def with_values(self, values: Dense) -> "Ragged":
        """The same rows over other values, such as a model's output for each token."""
        values = tensors.as_tensor("values", values)
        if len(values) != len(self._values):
            raise InputError(f"the rows hold {len(self._values)} values, not {len(values)}")
        return self._new(values, self._offsets, self._inner)

    def to(self, target: torch.device | torch.dtype | str | int, *, non_blocking: bool = False) -> "Ragged":
        """The values on another device or in another dtype. Offsets stay on the host."""
        return self._new(self._values.to(target, non_blocking=non_blocking), self._offsets, self._inner)

    def to_padded(
        self, *, side: Literal["left", "right"] = "right", value: float = 0, length: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """A tensor [rows, length, ...] padded with `value` on `side`, and the mask of what is real."""
        need_flat("to_padded", self)
        one_of("side", side, ("left", "right"))
        lengths = self.lengths
        longest = int(lengths.max(initial=0))
        length = longest if length is None else whole_number("length", length, longest)
        mask = np.arange(length)[:: -1 if side == "left" else 1] < lengths[:, None]
        # One `take` fills the result: a real place points to its value, any other to a row of padding after them.
        places = np.full(mask.size, len(self._values))
        places[mask.ravel()] = np.arange(len(self._values))
        padded = tensors.take(tensors.concat([self._values, tensors.padding(self._values, value)]), places)
        return padded.view(*mask.shape, *padded.shape[1:]), torch.from_numpy(mask).to(self.device)

    def tolist(self) -> list[Any]:
        """The rows as Python lists."""
        items = self._values.tolist()
        for level in (self.sequences, self._inner):
            if level is not None:
                items = [items[start:stop] for start, stop in pairwise(level._offsets.tolist())]
        return items

    def equals(self, other: object) -> bool:
        """Whether rows, dtype and bits agree. Any NaN equals any other."""
        return (
            isinstance(other, Ragged)
            and np.array_equal(self._offsets, other._offsets)
            and (other._inner is None if self._inner is None else self._inner.equals(other._inner))
            and tensors.same_tensor(self._values, other._values)
        )

    def __repr__(self) -> str:
        return f"Ragged({len(self):,} rows, {summary(self)})"

    def __copy__(self) -> "Ragged":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return Ragged._new, (tensors.Pickled(self._values), self._offsets, self._inner)

    def _trim(self, start: object, stop: object) -> "Ragged":
        """`row[start:stop]` of each row. A bound is None, a number, or a number for each row."""
        need_flat("slicing within rows", self)
        lengths = self.lengths

        def resolve(bound: object) -> Ints:
            bounds = as_ints("a slice's bounds", [bound] * len(self) if is_one_index(bound) else bound)
            if len(bounds) != len(self):
                raise InputError(f"a slice has {len(bounds)} bounds for {len(self)} rows")
            return np.clip(np.where(bounds < 0, bounds + lengths, bounds), 0, lengths)

        first = resolve(0 if start is None else start)
        kept = np.maximum(resolve(lengths if stop is None else stop) - first, 0)
        starts = self._offsets[:-1] + first
        edges = np.stack([starts, starts + kept], axis=1).ravel()
        return self._new(tensors.take_spans(self._values, edges, 2 * np.arange(len(self))), offsets_of(kept))


unchecked_ragged = Ragged._new


def sequence_lengths(ragged: Ragged) -> Ragged | None:
    """The lengths of each row's sequences, or None where rows are not lists of sequences."""
    return ragged._inner


def need_flat(action: str, ragged: Ragged) -> None:
    if ragged._inner is not None:
        raise InputError(f"{action} needs one sequence in each row: use .sequences")


def take_rows(ragged: Ragged, rows: Ints) -> Ragged:
    """`take`, for row numbers that are known to be in range."""
    offsets = ragged.offsets
    values = tensors.take_spans(ragged.values, offsets, rows)
    inner = None if ragged._inner is None else take_rows(ragged._inner, rows)
    return Ragged._new(values, offsets_of(offsets[1:][rows] - offsets[rows]), inner)


def split_at(ragged: Ragged, edges: Ints) -> list[Ragged]:
    """Views of the rows from each of `edges` to the next."""
    if len(edges) == 1:
        return []
    offsets = ragged.offsets
    # One split, not many slices: the backward pass of each slice would fill a whole gradient.
    pieces = ragged.values.split_with_sizes(np.diff(offsets[edges]).tolist())
    inners = [None] * len(pieces) if ragged._inner is None else split_at(ragged._inner, edges)
    return [
        Ragged._new(values, offsets[start : stop + 1] - offsets[start], inner)
        for values, inner, (start, stop) in zip(pieces, inners, pairwise(edges.tolist()), strict=True)
    ]


def summary(ragged: Ragged) -> str:
    text = tensors.row_type(ragged.values)
    if ragged._inner is not None:
        text += f", {len(ragged._inner.values):,} sequences"
    if len(lengths := ragged.lengths):
        text += f", lengths {lengths.min():,} to {lengths.max():,} (mean {lengths.mean():,.1f})"
    return text
