"""Named columns over rows that are known by id."""

import math
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

import numpy as np
import torch

from tailrace._checks import instance_of, some, whole_number
from tailrace._dynamic import Cell
from tailrace.balance import Plan
from tailrace.batch import columns, files, formats, plans
from tailrace.batch.cells import BytesLike
from tailrace.batch.columns import Cells, Column, Info, Parts, as_column, same, share_offsets
from tailrace.batch.ids import Ids, check_groups
from tailrace.batch.indices import Integers, as_ints, as_offsets, as_row, as_rows, is_one_index, offsets_of
from tailrace.batch.ragged import Ragged, split_at, take_rows
from tailrace.errors import InputError

_T = TypeVar("_T")


class Batch:
    """Named columns over rows that are known by id.

    A column is a Ragged, a tensor or array with a row for each sample, or a list of any objects (cells).
    `ids` are unique strings, made up if not given. `info` is what holds for the batch as a whole.

    >>> batch = Batch({"tokens": Ragged.from_list([[1, 2], [3]]), "reward": torch.tensor([0, 1])}, ids=["a", "b"])
    >>> good = batch[batch["reward"] > 0]
    >>> good.ids, good["tokens"].tolist()
    (Ids(['b']), [[3]])

    No operation edits a batch. Results share what they can with it, so do not write to a column in place.
    """

    __slots__ = ("_columns", "_ids", "_info")

    def __init__(
        self,
        columns: Mapping[str, object] | None = None,
        *,
        ids: Iterable[str] | None = None,
        info: Mapping[str, object] | None = None,
    ) -> None:
        columns, info = _as_dict("columns", columns), _as_dict("info", info)
        given = {name: as_column(f"column {name!r}", column) for name, column in columns.items()}
        self._ids = Ids.made_up(len(next(iter(given.values()), ()))) if ids is None else Ids.of(ids)
        for name, column in given.items():
            if not isinstance(name, str):
                raise InputError(f"column names must be strings, not {name!r}")
            if len(column) != len(self._ids):
                raise InputError(f"column {name!r} has {len(column)} rows, but the batch has {len(self)}")
        self._columns = share_offsets(given)
        self._info: Info = info

    @staticmethod
    def _new(columns: dict[str, Column], ids: Ids, info: Mapping[str, object]) -> "Batch":
        """Skip the checks, for parts that are known to fit."""
        batch = object.__new__(Batch)
        batch._columns = {name: Cells(one) if type(one) is list else one for name, one in columns.items()}
        batch._ids, batch._info = ids, dict(info)
        return batch

    @property
    def ids(self) -> Ids:
        """The rows' ids: a read-only sequence of unique strings."""
        return self._ids

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self._columns)

    @property
    def info(self) -> Info:
        """What holds for the batch as a whole. Every operation carries it along."""
        return self._info

    @property
    def nbytes(self) -> int:
        """The memory that columns and ids hold. A cell that rows share counts once."""
        return columns.nbytes([self._ids.packed, *self._columns.values()])

    def items(self) -> Iterable[tuple[str, Any]]:
        """Each column with its name."""
        return self._columns.items()

    def __len__(self) -> int:
        return len(self._ids)

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[dict[str, Cell]]:
        return (self[row] for row in range(len(self)))

    # A column's kind is known only at run time. As a union, it would fail `batch["x"].sum()` in a type checker.
    @overload
    def __getitem__(self, key: str) -> Any: ...
    @overload
    def __getitem__(self, key: int) -> dict[str, Cell]: ...
    @overload
    def __getitem__(self, key: slice | Integers) -> "Batch": ...
    def __getitem__(self, key: Any) -> object:
        """A column by name, a row as a dict, a view of a run of rows, or a copy of any other rows."""
        if isinstance(key, str):
            if key not in self._columns:
                raise KeyError(f"there is no column {key!r}; the columns are {self.columns}")
            return self._columns[key]
        if is_one_index(key):
            row = as_row(key, len(self))
            return {name: column[row] for name, column in self.items()}
        if isinstance(key, slice) and key.step in (None, 1):
            return self._new({name: column[key] for name, column in self.items()}, self._ids[key], self._info)
        if isinstance(key, tuple):  # batch[0, 1] looks like a cell, and would be two rows
            raise InputError(f"a batch takes one index, not {reprlib.repr(key)}: use take or select")
        return self.take(key)

    def equals(self, other: object) -> bool:
        """Whether ids, info and columns agree in type and value. Any NaN equals any other."""
        return isinstance(other, Batch) and same(parts_of(self), parts_of(other))

    def __repr__(self) -> str:
        return columns.describe(parts_of(self))

    # Rows

    def take(self, indices: Integers | slice) -> "Batch":
        """A copy of the rows that `indices`, or a mask, selects.

        A row keeps its id unless it is taken several times: its copies are `id#0`, `id#1` and so on.
        """
        rows = as_rows(indices, len(self))
        taken = {name: columns.take(column, rows) for name, column in self.items()}
        return self._new(share_offsets(taken), self._ids.take(rows), self._info)

    def repeat(self, times: int, *, interleave: bool = True) -> "Batch":
        """Each row `times` times: a, a, b, b, or without `interleave` a, b, a, b. Cells are shared."""
        rows, times = np.arange(len(self)), whole_number("times", times, 0)
        return self.take(np.repeat(rows, times) if interleave else np.tile(rows, times))

    def split(self, sizes: Integers) -> list["Batch"]:
        """Views of consecutive runs of rows, `sizes[i]` in each."""
        edges = as_offsets("sizes", sizes, len(self))
        pieces = {name: columns.split(column, edges) for name, column in self.items()}
        return self._from_pieces(pieces, split_at(self._ids.packed, edges))

    def _from_pieces(self, pieces: Mapping[str, Sequence[Column]], ids: list[Ragged]) -> list["Batch"]:
        return [
            self._new({name: piece[part] for name, piece in pieces.items()}, Ids(packed), self._info)
            for part, packed in enumerate(ids)
        ]

    def group_by(self, name: str) -> dict[Cell, "Batch"]:
        """The rows of each value of a column, in the order in which the values first appear."""
        column = self[name]
        groups: dict[Cell, list[int]] = {}
        for row, key in enumerate(column if isinstance(column, list) else column.tolist()):
            try:
                group = groups.setdefault(math.nan if isinstance(key, float) and key != key else key, [])
            except TypeError:
                raise InputError(f"cannot group by {name!r}: {reprlib.repr(key)} is not hashable") from None
            group.append(row)
        ordered = self.take([row for group in groups.values() for row in group])
        return dict(zip(groups, ordered.split([len(group) for group in groups.values()]), strict=True))

    @staticmethod
    def concat(parts: Iterable["Batch"]) -> "Batch":
        """The rows of all parts. Those that have rows must have the same columns, and ids of their own."""
        parts = [need_batch("each part of a concat", part) for part in parts]
        info = columns.merged_info(part.info for part in parts)
        parts = [part for part in parts if len(part)] or parts[:1] or [Batch()]
        for part in parts:
            if odd := part._columns.keys() ^ parts[0]._columns.keys():
                raise InputError(f"only some of the batches have the columns {some(sorted(odd))}")
        ids = Ids(Ragged.concat(part._ids.packed for part in parts)).checked()
        joined = {}
        for name in parts[0]._columns:
            try:
                joined[name] = columns.concat([part._columns[name] for part in parts])
            except InputError as error:
                raise InputError(f"column {name!r}: {error}") from None
        if "group" in joined and len(parts) > 1:
            check_groups(ids, joined["group"])
        return Batch._new(share_offsets(joined), ids, info)

    # Plans

    @overload
    def cut(self, plan: Plan, rank: None = None) -> list[list["Batch"]]: ...
    @overload
    def cut(self, plan: Plan, rank: int) -> list["Batch"]: ...
    def cut(self, plan: Plan, rank: int | None = None) -> list[list["Batch"]] | list["Batch"]:
        """The plan's micro-batches, as `[rank][step]`, or the steps of one rank. They share one copy."""
        rows, sizes = plans.rows(plan, rank)
        if len(plan.order) != len(self):
            raise InputError(f"the plan is for {len(plan.order)} rows, but the batch has {len(self)}")
        edges = offsets_of(sizes)
        pieces = {name: columns.cut(column, rows, edges) for name, column in self.items()}
        parts = self._from_pieces(pieces, split_at(take_rows(self._ids.packed, rows), edges))
        by_rank = [parts[start : start + plan.steps] for start in range(0, len(parts), plan.steps)]
        return by_rank if rank is None else parts

    @staticmethod
    def restore(
        outputs: Sequence[object], plan: Plan, rank: int | None = None, *, lengths: Integers | None = None
    ) -> Any:
        """Undo `cut`: one Batch, Ragged, tensor or list from the outputs of its steps, in the original order.

        Each output has a row for each row of its step. With `lengths`, those of all rows in their original
        order, each is a tensor with a row for each token instead, and the result is a Ragged. The output of
        an empty step is ignored, and may be None.
        """
        order = plans.restoring_order(plan, rank)
        tokens = None if lengths is None else as_ints("lengths", lengths)
        if tokens is not None and len(tokens) != len(plan.order):
            raise InputError(f"the plan is for {len(plan.order)} rows, but there are {len(tokens)} lengths")
        parts: list[Any] = []  # Batches, or columns of one kind
        for what, output, rows in plans.by_step(outputs, plan, rank):
            # An empty step's output matters only where all are empty: it then tells the result's type.
            if not len(rows) and (len(order) or output is None):
                continue
            part: Any = output if isinstance(output, Batch) else as_column(what, output)
            part = part if len(rows) else part[:0]
            size, unit = (len(rows), "rows") if tokens is None else (tokens[rows].sum(), "tokens")
            if len(part) != size:
                raise InputError(f"{what} has {len(part)} rows, but the step has {size} {unit}")
            parts.append(part if tokens is None else Ragged.from_lengths(part, tokens[rows]))
        parts = parts or [torch.empty(0) if tokens is None else Ragged(torch.empty(0), [0])]
        if all(isinstance(part, Batch) for part in parts):
            return Batch.concat(parts).take(order)
        restored = columns.take(columns.concat(parts), order)
        return list(restored) if isinstance(restored, list) else restored

    # Columns

    def select(self, *names: str) -> "Batch":
        """Only these columns, in this order."""
        return self._new({name: self[name] for name in columns.need_names(names)}, self._ids, self._info)

    def drop(self, *names: str) -> "Batch":
        """All columns but these."""
        dropped = self.select(*names)
        return self.select(*(name for name in self._columns if name not in dropped))

    def rename(self, names: Mapping[str, str] | None = None, /, **more: str) -> "Batch":
        """Rename columns, given as old name to new name."""
        names = _as_dict("names", names) | more
        self.select(*names)  # refuses unknown names
        renamed = {names.get(name, name): column for name, column in self.items()}
        if len(renamed) < len(self._columns):
            raise InputError(f"renaming {names} would give two of the columns {self.columns} one name")
        return Batch(renamed, ids=self._ids, info=self._info)

    def with_columns(self, columns: Mapping[str, object] | None = None, /, **more: object) -> "Batch":
        """Add or replace columns, whose rows are in this batch's order."""
        return Batch(self._columns | _as_dict("columns", columns) | more, ids=self._ids, info=self._info)

    def with_info(self, info: Mapping[str, object] | None = None, /, **more: object) -> "Batch":
        """Add or replace entries of `info`."""
        return self._new(self._columns, self._ids, self._info | _as_dict("info", info) | more)

    def drop_info(self, *keys: str) -> "Batch":
        """Leave out these entries of `info`."""
        for key in keys:
            if key not in list(self._info):
                raise KeyError(f"info has no key {key!r}; its keys are {list(self._info)}")
        kept = {key: value for key, value in self._info.items() if key not in keys}
        return self._new(self._columns, self._ids, kept)

    def with_ids(self, ids: Iterable[str]) -> "Batch":
        """The same rows under other ids."""
        ids = Ids.of(ids)
        if len(ids) != len(self):
            raise InputError(f"there are {len(ids)} ids for {len(self)} rows")
        return self._new(self._columns, ids, self._info)

    def join(self, other: "Batch") -> "Batch":
        """Add the columns of `other`, which has the same ids in any order. Columns in both must be equal."""
        need_batch("the other side of a join", other)
        if self._ids != other._ids:
            rows = other._ids.rows_of(self._ids)
            taken = {name: columns.take(column, rows) for name, column in other.items()}
            other = self._new(taken, self._ids, other._info)
        for name, column in other.items():
            if name in self and not same(self[name], column):
                raise InputError(f"column {name!r} differs between the batches: drop or rename one")
        added = {name: column for name, column in other.items() if name not in self}
        info = columns.merged_info([self.info, other.info])
        return self._new(share_offsets(self._columns | added), self._ids, info)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Batch":
        """Move the tensor and Ragged columns. Cells stay as they are."""
        try:
            device = torch.device(device)
        except (TypeError, RuntimeError) as error:
            raise InputError(f"a batch moves to a device, such as 'cuda:0', not to {device!r}") from error
        moved = {
            name: column if isinstance(column, list) else column.to(device, non_blocking=non_blocking)
            for name, column in self.items()
        }
        return self._new(moved, self._ids, self._info)

    # Formats

    def to_bytes(self) -> bytes:
        """The fastest format, for `from_bytes`."""
        return b"".join(formats.to_pieces(parts_of(self)))

    @staticmethod
    def from_bytes(data: BytesLike) -> "Batch":
        """Read any bytes-like object without copying: the batch's tensors are views of it."""
        return Batch._new(*formats.from_bytes(data))

    def to_json(self) -> str:
        """Strict JSON, from which `from_json` gets every bit back."""
        return formats.to_json(parts_of(self)).decode()

    @staticmethod
    def from_json(text: str | bytes) -> "Batch":
        """Read what `to_json` wrote."""
        return Batch._new(*formats.from_json(text))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.parquet` file, a `.json` file, or under any other name the bytes format, atomically."""
        files.save(parts_of(self), path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Batch":
        """Read a file that `save` wrote, in any of its formats."""
        return Batch._new(*files.load(path))

    def __copy__(self) -> "Batch":
        return self._new(*parts_of(self))

    def __reduce__(self) -> tuple[object, ...]:
        return Batch._new, columns.pickled((self._columns, self._ids, self._info), {})


unchecked_batch = Batch._new


def parts_of(batch: Batch) -> Parts:
    return Parts(batch._columns, batch._ids, batch._info)


def need_batch(what: str, value: object) -> Batch:
    return instance_of(what, value, Batch)


def _as_dict(what: str, mapping: Mapping[str, _T] | None) -> dict[str, _T]:
    if not isinstance(mapping, Mapping | None):
        raise InputError(f"{what} must be a dict, not {reprlib.repr(mapping)}")
    return dict(mapping or {})
