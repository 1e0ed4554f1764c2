"""Rows of a store, by reference."""

# ruff: noqa: SLF001 (the functions after the class are its internal interface, kept off its public one)

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any, Protocol, overload

import numpy as np

from tailrace._checks import some
from tailrace.balance import Plan
from tailrace.batch import Batch, Ragged, plans
from tailrace.batch.columns import merged_info, need_names
from tailrace.batch.ids import Ids
from tailrace.batch.indices import Ints, as_offsets, as_rows, has_repeats, offsets_of
from tailrace.batch.ragged import take_rows
from tailrace.errors import InputError

Lengths = dict[str, Ints | None]  # of each column's rows; None where the column is not ragged
_Narrow = tuple[str, bytes]  # numbers in the smallest dtype that holds them


class RowStore(Protocol):
    """The part of `Store` that works on rows. `Store` itself is defined in terms of `BatchMeta`."""

    def put(self, batch: Batch, partition: str = "train", *, timeout: float | None = None) -> "BatchMeta": ...
    def get(self, rows: "BatchMeta", columns: Sequence[str] | None = None) -> Batch: ...
    def update(self, meta: "BatchMeta", batch: Batch) -> "BatchMeta": ...
    def drop(self, rows: "BatchMeta") -> None: ...


class BatchMeta:
    """Rows of a store as ids, column names and lengths, with no payload. It does not keep them from being freed.

    It is cheap to send, and is taken, split, cut, selected and joined as a `Batch` is:

        plan = tr.plan(meta.lengths("tokens"), ranks=2)
        batches = [store.get(part) for part in meta.cut(plan, rank)]
    """

    __slots__ = ("_ids", "_info", "_lengths", "_partition", "_sources", "_store")

    def __init__(
        self,
        store: RowStore,
        partition: str,
        ids: Ids,
        lengths: Lengths,
        info: Mapping[str, object],
        sources: Ragged | None = None,
    ) -> None:
        """Only a store makes these. `sources` are the stored rows' ids, where `take` has renamed copies."""
        self._store, self._partition, self._ids, self._lengths = store, partition, ids, lengths
        self._info, self._sources = dict(info), sources

    @property
    def store(self) -> RowStore:
        return self._store

    @property
    def partition(self) -> str:
        return self._partition

    @property
    def ids(self) -> Ids:
        return self._ids

    @property
    def columns(self) -> list[str]:
        return list(self._lengths)

    @property
    def info(self) -> dict[str, Any]:
        return self._info

    def __len__(self) -> int:
        return len(self._ids)

    def __contains__(self, name: object) -> bool:
        return name in self._lengths

    def __repr__(self) -> str:
        return f"BatchMeta({len(self):,} rows of {self._partition!r}, columns {self.columns})"

    def lengths(self, column: str) -> Ints:
        """The lengths of a ragged column's rows, as they were when this was made."""
        if (lengths := self.select(column)._lengths[column]) is None:
            raise InputError(f"column {column!r} is not ragged, so it has no lengths")
        return lengths.astype(np.int64)

    def take(self, indices: object) -> "BatchMeta":
        """Copies of a row are named as in a Batch. They can be read, but are no rows of the store."""
        rows = as_rows(indices, len(self))
        renamed = self._sources is not None or has_repeats(rows)
        sources = take_rows(stored_ids(self).packed, rows) if renamed else None
        return self._rows(rows, self._ids.take(rows), sources)

    def split(self, sizes: object) -> list["BatchMeta"]:
        runs = [slice(*run) for run in pairwise(as_offsets("sizes", sizes, len(self)).tolist())]
        sources = self._sources
        return [self._rows(run, self._ids[run], None if sources is None else sources[run]) for run in runs]

    @overload
    def cut(self, plan: Plan, rank: None = None) -> list[list["BatchMeta"]]: ...
    @overload
    def cut(self, plan: Plan, rank: int) -> list["BatchMeta"]: ...
    def cut(self, plan: Plan, rank: int | None = None) -> list[list["BatchMeta"]] | list["BatchMeta"]:
        rows, sizes = plans.rows(plan, rank)
        if len(plan.order) != len(self):
            raise InputError(f"the plan is for {len(plan.order)} rows, but there are {len(self)}")
        parts = self.take(rows).split(sizes)
        remaining = iter(parts)
        return parts if rank is not None else [list(islice(remaining, len(own))) for own in plan.indices]

    def select(self, *names: str) -> "BatchMeta":
        for name in need_names(names):
            if name not in self._lengths:
                raise KeyError(f"there is no column {name!r}; the columns are {self.columns}")
        return self._with({name: self._lengths[name] for name in names}, self._info)

    def with_info(self, info: Mapping[str, object] | None = None, /, **more: object) -> "BatchMeta":
        return self._with(self._lengths, {**self._info, **(info or {}), **more})

    def drop_info(self, *keys: str) -> "BatchMeta":
        return self._with(self._lengths, Batch(info=self._info).drop_info(*keys).info)

    def join(self, other: "BatchMeta") -> "BatchMeta":
        """Add the columns of `other`, which has the same ids in any order."""
        info = _common_info("join", [self, other])
        if self._ids != other._ids:
            other = other.take(other._ids.rows_of(self._ids))
        for name in self._lengths.keys() & other._lengths.keys():
            if not np.array_equal(self._lengths[name], other._lengths[name]):  # type: ignore[arg-type]
                raise InputError(f"column {name!r} differs in its lengths: it was replaced in between")
        return self._with(self._lengths | other._lengths, info)

    @staticmethod
    def concat(parts: Iterable["BatchMeta"]) -> "BatchMeta":
        """The rows of all parts. Those that have rows must have the same columns, and ids of their own."""
        parts = list(parts)
        info = _common_info("concat", parts)
        parts = [part for part in parts if len(part)] or parts[:1]
        first = parts[0]
        if odd := {name for part in parts for name in part._lengths.keys() ^ first._lengths.keys()}:
            raise InputError(f"only some of the parts have the columns {some(sorted(odd))}")
        lengths: Lengths = {}
        for name in first._lengths:
            known = [own for part in parts if (own := part._lengths[name]) is not None]
            lengths[name] = np.concatenate(known, dtype=np.int64) if len(known) == len(parts) else None
        ids = Ids(Ragged.concat(part._ids.packed for part in parts)).checked()
        renamed = any(part._sources is not None for part in parts)
        sources = Ragged.concat(stored_ids(part).packed for part in parts) if renamed else None
        return BatchMeta(first._store, first._partition, ids, lengths, info, sources)

    def _rows(self, rows: Ints | slice, ids: Ids, sources: Ragged | None) -> "BatchMeta":
        lengths = {name: None if own is None else own[rows] for name, own in self._lengths.items()}
        return BatchMeta(self._store, self._partition, ids, lengths, self._info, sources)

    def _with(self, lengths: Lengths, info: Mapping[str, object]) -> "BatchMeta":
        return BatchMeta(self._store, self._partition, self._ids, lengths, info, self._sources)

    def __reduce__(self) -> tuple[object, ...]:
        known: dict[_Narrow, _Narrow] = {}  # columns often have equal lengths; pickle writes one object once

        def narrow(numbers: Ints) -> _Narrow:
            small = numbers.astype(np.min_scalar_type(numbers.max(initial=0)))
            return known.setdefault(key := (small.dtype.str, small.tobytes()), key)

        lengths = {name: None if own is None else narrow(own) for name, own in self._lengths.items()}
        ids = self._ids.packed.values.numpy().tobytes(), narrow(self._ids.packed.lengths)
        return _unpickle, (self._store, self._partition, ids, lengths, self._info, self._sources)


def stored_ids(meta: BatchMeta) -> Ids:
    """The ids as the store knows them. After `take([0, 0])`, the rows "a#0" and "a#1" are both its "a"."""
    return meta.ids if meta._sources is None else Ids(meta._sources)


def with_written(meta: BatchMeta, lengths: Lengths, info: Mapping[str, object]) -> BatchMeta:
    return meta._with(meta._lengths | lengths, {**meta.info, **info})


def _unpickle(
    store: RowStore,
    partition: str,
    ids: tuple[bytes, _Narrow],
    lengths: dict[str, _Narrow | None],
    info: Mapping[str, object],
    sources: Ragged | None,
) -> BatchMeta:
    def widen(numbers: _Narrow) -> Ints:
        return np.frombuffer(numbers[1], numbers[0]).astype(np.int64)

    wide = {name: None if own is None else widen(own) for name, own in lengths.items()}
    packed = Ids.unchecked(bytearray(ids[0]), offsets_of(widen(ids[1])))
    return BatchMeta(store, partition, packed, wide, info, sources)


def _common_info(action: str, parts: list[BatchMeta]) -> dict[str, object]:
    if not parts or not all(isinstance(part, BatchMeta) for part in parts):
        raise InputError(f"{action} needs one or more BatchMeta, not {reprlib.repr(parts)}")
    if len(homes := {(repr(part.store), part.partition) for part in parts}) > 1:
        raise InputError(f"{action} needs rows of one store and partition, not of {sorted(homes)}")
    return merged_info(part.info for part in parts)
