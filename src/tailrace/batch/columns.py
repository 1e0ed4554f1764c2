"""What a batch does to one column, for each of the three kinds: a Ragged, a tensor or a list of cells."""

import reprlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch import Tensor

from tailrace._dynamic import Cell
from tailrace.batch import ragged, tensors
from tailrace.batch.ids import Ids
from tailrace.batch.indices import Ints
from tailrace.batch.ragged import Ragged, sequence_lengths, split_at, take_rows, unchecked_ragged
from tailrace.errors import InputError

Column = Ragged | Tensor | list[Cell]
Info = dict[str, Cell]

_CACHED_CELLS = 2048  # so many cells stay in the processor's cache


class Cells(list[Cell]):
    """A column of cells: a list that refuses edits, since batches share it. Slices and copies are plain."""

    __slots__ = ()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a batch's column is read-only: edit list(column), and give that to with_columns")

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return list, (), None, iter(self)


class Parts(NamedTuple):
    """What a batch is made of, and what the formats read and write."""

    columns: dict[str, Column]
    ids: Ids
    info: Info


def as_column(what: str, value: object) -> Column:
    if isinstance(value, Ragged | Cells):
        return value
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind not in "biufc":
        return Cells(value if value.dtype.kind in "mM" else value.tolist())
    if isinstance(value, Tensor | np.ndarray):
        return tensors.as_tensor(what, value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        return Cells(value)
    raise InputError(f"{what} must be a Ragged, a tensor or a list of cells, not {reprlib.repr(value)}")


def take(column: Column, rows: Ints) -> Column:
    if isinstance(column, Ragged):
        return take_rows(column, rows)
    if isinstance(column, Tensor):
        return tensors.take(column, rows)
    if len(rows) * 4 < len(column):
        return Cells([column[row] for row in rows.tolist()])
    # Each copy of a list touches every cell's reference count. In short runs, only the first misses the cache.
    cells, taken = np.fromiter(column, object, len(column)), Cells()
    for start in range(0, len(rows), _CACHED_CELLS):
        list.extend(taken, cells.take(rows[start : start + _CACHED_CELLS]).tolist())
    return taken


def split(column: Column, edges: Ints) -> Sequence[Column]:
    if isinstance(column, Ragged):
        return split_at(column, edges)
    if isinstance(column, Tensor):
        return column.split_with_sizes(np.diff(edges).tolist()) if len(edges) > 1 else []
    return [Cells(column[start:stop]) for start, stop in pairwise(edges.tolist())]


def cut(column: Column, rows: Ints, edges: Ints) -> Sequence[Column]:
    """`take`, then `split`. Cells skip the long list in between, which the garbage collector would walk."""
    if not isinstance(column, list):
        return split(take(column, rows), edges)
    cells = np.fromiter(column, object, len(column))
    return [Cells(cells.take(rows[start:stop]).tolist()) for start, stop in pairwise(edges.tolist())]


def concat(parts: Sequence[Any]) -> Column:
    if all(isinstance(part, Ragged) for part in parts):
        return Ragged.concat(parts)
    if all(isinstance(part, Tensor) for part in parts):
        return tensors.concat(parts)
    if all(isinstance(part, list) for part in parts):
        return Cells(chain.from_iterable(parts))
    kinds = sorted({type(part).__name__ for part in parts})
    raise InputError(f"cannot concatenate a {' with a '.join(kinds)}")


def share_offsets(columns: dict[str, Column]) -> dict[str, Column]:
    """Hold equal offsets once: with short rows they are a good part of a batch."""
    known: list[Ints] = []

    def shared(column: Column) -> Column:
        if not isinstance(column, Ragged):
            return column
        for offsets in known:
            if offsets is column.offsets:
                return column
            if offsets[-1] == column.offsets[-1] and np.array_equal(offsets, column.offsets):
                return unchecked_ragged(column.values, offsets, sequence_lengths(column))
        known.append(column.offsets)
        return column

    return {name: shared(column) for name, column in columns.items()}


def same(one: Cell, other: Cell) -> bool:
    """Whether two columns or cells agree in type and value, at every depth. Any NaN equals any other."""
    if one is other:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return tensors.same_tensor(one, other)
    if type(one) is not type(other) and {type(one), type(other)} != {list, Cells}:
        return False
    if isinstance(one, Ragged):
        return one.equals(other)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(same(value, other[key]) for key, value in one.items())
    if isinstance(one, float):
        return one.hex() == float.hex(other)
    if isinstance(one, np.ndarray | np.generic):
        if one.dtype != other.dtype or one.shape != other.shape:
            return False
        same_bytes = not one.dtype.hasobject and one.tobytes() == other.tobytes()
        return same_bytes or same(one.tolist(), other.tolist())
    return bool(one == other or (one != one and other != other))


def nbytes(columns: Sequence[Column]) -> int:
    """The memory that the columns hold. What several rows or columns share counts once."""
    seen: set[int] = set()
    total = 0
    waiting: list[object] = list(columns)
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Ragged):
            inner = sequence_lengths(value)
            waiting += [value.values, value.offsets] + ([] if inner is None else [inner])
        elif isinstance(value, Tensor | np.ndarray):
            total += value.nbytes
            if isinstance(value, np.ndarray) and value.dtype == object:
                waiting.extend(value.flat)
        else:
            total += sys.getsizeof(value)
            if isinstance(value, dict):
                waiting += [*value, *value.values()]
            elif isinstance(value, list | tuple):
                waiting += value
    return total


def describe(parts: Parts) -> str:
    """A batch's repr: a line for each column."""
    names = [name if name.isprintable() else repr(name) for name in parts.columns]
    lines = [f"Batch({len(parts.ids):,} rows, {_size([parts.ids.packed, *parts.columns.values()])})"]
    for name, column in zip(names, parts.columns.values(), strict=True):
        lines.append(f"  {name:{max(map(len, names))}}  {_size([column]):>8}  {summary(column)}")
    return "\n".join([*lines, f"  info: {reprlib.repr(parts.info)}"] if parts.info else lines)


def _size(columns: Sequence[Column]) -> str:
    size = nbytes(columns)
    power = min((len(str(size)) - 1) // 3, 3)
    return f"{size / 1000**power:.1f} {' kMG'[power]}B" if power else f"{size} B"


def summary(column: Column) -> str:
    if isinstance(column, Ragged):
        return f"ragged {ragged.summary(column)}"
    if isinstance(column, Tensor):
        return tensors.row_type(column)
    kinds = sorted({"None" if cell is None else type(cell).__name__ for cell in column})
    return f"cells of {', '.join(kinds)}" if kinds else "cells"


def pickled(value: Cell, done: dict[int, Cell]) -> Cell:
    """A column or cell that pickles without the storage its tensors are views of. Sharing is kept."""
    if id(value) in done:
        return done[id(value)]
    done[id(value)] = result = value  # what a cell that contains itself will find
    if isinstance(value, Tensor) and tensors.is_dense(value):
        result = tensors.Pickled(value)
    elif type(value) is dict:
        result = dict(zip(value, _pickled_all(list(value.values()), done), strict=True))
    elif type(value) in (list, Cells):
        result = list(_pickled_all(value, done))
    elif type(value) is tuple:
        result = tuple(_pickled_all(value, done))
    done[id(value)] = result
    return result


def _pickled_all(values: Sequence[Cell], done: dict[int, Cell]) -> Sequence[Cell]:
    if any(issubclass(kind, Tensor | dict | list | tuple) for kind in set(map(type, values))):
        return [pickled(value, done) for value in values]
    return values


def column_names(what: str, names: str | Iterable[str]) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"{what} must be a column's name or a list of names, not {reprlib.repr(names)}")
    return list(map(str, listed))


def counted_columns(by: str | Iterable[str]) -> list[str]:
    """The argument `by`: the columns whose lengths add up to a row's tokens."""
    names = column_names("by", by)
    if not names or len(set(names)) < len(names):
        raise InputError(f"by must name at least one column, and none twice, not {reprlib.repr(names)}")
    return names


def need_names(names: Sequence[str]) -> Sequence[str]:
    for name in names:
        if not isinstance(name, str):
            raise InputError(f"column names must be strings, each an argument of its own, not {name!r}")
    return names


def merged_info(infos: Iterable[Mapping[str, object]]) -> Info:
    info: Info = {}
    for own in infos:
        for key, value in own.items():
            if not same(info.setdefault(key, value), value):
                both = f"{reprlib.repr(info[key])} and {reprlib.repr(value)}"
                raise InputError(f"info[{key!r}] differs: {both}; drop_info removes it")
    return info
