"""The store as its users see it, whichever transport lies below."""

import contextlib
import os
import reprlib
import zlib
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tailrace._checks import require_ray, some, whole_number
from tailrace.batch import Batch, Ragged, sampled
from tailrace.batch.batch import need_batch, unchecked_batch
from tailrace.batch.columns import Column, counted_columns
from tailrace.batch.ids import Ids
from tailrace.errors import InputError, StoreError
from tailrace.store import checkpoint, chunks, local
from tailrace.store import messages as m
from tailrace.store.claim import Claim
from tailrace.store.dataset import Dataset
from tailrace.store.link import Link, Session, deadline_after
from tailrace.store.meta import BatchMeta


class Store:
    """Rows by id in named partitions. Make one with `Store.local()` or `Store.ray()`.

    Any thread may use it, and it pickles to reach other processes. It ends when the handle that started it is
    closed, or that handle's process ends.
    """

    def __init__(self, link: Link, stop: Callable[[], None] | None = None) -> None:
        self._link, self._stop, self._process = link, stop, os.getpid()

    @staticmethod
    def local(*, max_bytes: int | None = None, attempts: int = 3) -> "Store":
        """A store for this machine: a child process, and shared memory."""
        return Store._start("local", _settings(max_bytes, attempts))

    @staticmethod
    def ray(*, max_bytes: int | None = None, attempts: int = 3) -> "Store":
        """A store for the Ray cluster that this process is connected to."""
        return Store._start("ray", _settings(max_bytes, attempts))

    @staticmethod
    def load(path: str | os.PathLike[str], *, backend: Literal["local", "ray"] = "local") -> "Store":
        """A new store with what `save` wrote. Rows that were claimed at the time are ready again."""
        with checkpoint.read(path) as (manifest, batches), contextlib.ExitStack() as unless_loaded:
            store = unless_loaded.enter_context(Store._start(backend, manifest.settings))
            for name, partition in manifest.partitions.items():
                # Rows first, to keep their order. Their columns then need no room, as before.
                store.put(Batch(ids=partition.ids), name)
            for name, batch in batches:
                store._write(batch, name, None, add=False)
            for name, partition in manifest.partitions.items():
                store._ask(m.Restore(name, partition.state))
            unless_loaded.pop_all()
        return store

    @staticmethod
    def _start(backend: str, settings: m.Settings) -> "Store":
        if backend == "local":
            return Store(*local.start(settings))
        if backend != "ray":
            raise InputError(f"backend must be 'local' or 'ray', not {backend!r}")
        require_ray()
        from tailrace.store import cluster

        return Store(*cluster.start(settings))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the store as it is at one moment, with each task's progress. Others may go on using it."""
        checkpoint.write(path, *self._ask(m.Snapshot()))

    def close(self) -> None:
        """End the store, if this handle started it. On a copy of the handle this does nothing."""
        stop, self._stop = self._stop, None
        if stop and os.getpid() == self._process:
            stop()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._link,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and self._link.name == other._link.name

    def __hash__(self) -> int:
        return hash(self._link.name)

    def __repr__(self) -> str:
        return f"Store({self._link.name})"

    # Rows

    def put(self, batch: Batch, partition: str = "train", *, timeout: float | None = None) -> BatchMeta:
        """Add rows, or add or replace columns of rows that exist. Only a put with new rows waits for room.

        A rollout's rows are refused if they would replace those of another rollout, or join their groups.
        """
        lengths = self._write(
            need_batch("batch", batch), _name("partition", partition), deadline_after(timeout), add=True
        )
        return BatchMeta(self, partition, batch.ids, lengths, batch.info)

    def update(self, meta: BatchMeta, batch: Batch) -> BatchMeta:
        """Write columns of `meta`'s rows, which `batch` has in any order. Rows that were freed are an error."""
        if not isinstance(meta, BatchMeta):
            raise InputError(f"update needs a BatchMeta first, not {reprlib.repr(meta)}")
        partition, _, stored = self._rows(meta, None)
        if meta._sources is not None and meta.ids != stored:
            raise InputError("copies that take() made are no rows of the store: put() them as new rows")
        ids = need_batch("batch", batch).ids
        try:
            order = slice(None) if ids == meta.ids else ids.rows_of(meta.ids)
        except InputError:
            odd = some(sorted(set(ids) ^ set(meta.ids)))
            raise InputError(
                f"update needs a batch with the same ids as the meta, but only one of them has {odd}: "
                "give the Batch ids=meta.ids"
            ) from None
        written = self._write(batch, partition, None, add=False)
        lengths = {name: None if own is None else own[order] for name, own in written.items()}
        return meta._with(meta._lengths | lengths, meta.info | batch.info)

    def get(
        self,
        rows: BatchMeta | Iterable[str],
        columns: Sequence[str] | None = None,
        *,
        partition: str | None = None,
    ) -> Batch:
        """Rows in the order asked. By default a BatchMeta gives its columns, and ids those that all have."""
        partition, ids, stored = self._rows(rows, partition)
        names, info = (rows.columns, rows.info) if isinstance(rows, BatchMeta) else (None, {})
        names = names if columns is None else _names("columns", columns)
        found, payloads = self._ask(m.Get(partition, stored, names))
        return unchecked_batch(chunks.gather(found, ids, payloads), ids, info)

    def drop(self, rows: BatchMeta | Iterable[str], *, partition: str | None = None) -> None:
        """Free rows with all their columns. Rows that are gone already are passed over."""
        partition, _, stored = self._rows(rows, partition)
        self._ask(m.Drop(partition, stored))

    # Tasks

    def claim(
        self,
        task: str,
        *,
        columns: Sequence[str],
        rows: int | None = None,
        tokens: int | None = None,
        by: str | Sequence[str] | None = None,
        groups: int | None = None,
        group_size: int | None = None,
        partition: str = "train",
        timeout: float | None = None,
    ) -> Claim:
        """For `with` or `async with`: the next rows that have `columns` and that `task` has not had.

        Ask for so many `rows`, for as many as fit in `tokens` counted over the columns `by`, or for so many
        `groups` of `group_size` rows with the same value in the column `group`.
        """
        request = _claim(task, columns, rows, tokens, by, groups, group_size, partition)
        return Claim(self, request, timeout)

    def dataset(
        self,
        task: str,
        *,
        columns: Sequence[str],
        rows: int | None = None,
        tokens: int | None = None,
        by: str | Sequence[str] | None = None,
        groups: int | None = None,
        group_size: int | None = None,
        max_tokens: int | None = None,
        rank: int | None = None,
        ranks: int | None = None,
        partition: str = "train",
        timeout: float | None = None,
    ) -> Dataset:
        """A torch IterableDataset of this rank's micro-batches, until the partition is exhausted.

        All ranks share each claim, which is planned over `by` under `max_tokens`. `rank` and `ranks` default
        to those of torch.distributed.
        """
        request = _claim(task, columns, rows, tokens, by, groups, group_size, partition)
        if not request.by:
            raise InputError("a dataset needs `by`: the ragged columns whose lengths are balanced")
        if rank is None and ranks is None:
            grouped = dist.is_available() and dist.is_initialized()
            rank, ranks = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        rank = whole_number("rank", rank, 0)
        seat = m.Seat(0, rank, whole_number("ranks", ranks, rank + 1))
        cap = None if max_tokens is None else whole_number("max_tokens", max_tokens, 1)
        return Dataset(self, request, seat, cap, timeout)

    def declare(self, tasks: Sequence[str], *, partition: str = "train") -> None:
        """From now on, free each row once all of `tasks` have acknowledged it."""
        self._ask(m.Declare(_name("partition", partition), _names("tasks", tasks)))

    def seal(self, partition: str = "train") -> None:
        """No more rows will come. Claims get the last short batch, and after it an ExhaustedError."""
        self._ask(m.Seal(_name("partition", partition)))

    def clear(self, partition: str) -> None:
        """Forget a partition: its rows, its tasks and its seal."""
        self._ask(m.Clear(_name("partition", partition)))

    def stats(self) -> dict[str, Any]:
        """Rows and bytes, and each task's progress, as plain values."""
        return self._ask(m.Measure())[0].stats  # type: ignore[no-any-return]

    def _ask(self, request: m.Request) -> tuple[Any, Sequence[Any]]:
        with self._link.session() as session:
            return session.ask(request)

    def _rows(self, rows: BatchMeta | Iterable[str], partition: str | None) -> tuple[str, Ids, list[str]]:
        """The partition, the ids as the caller knows them, and as the store does."""
        if not isinstance(rows, BatchMeta):
            ids = Ids.of(rows)
            return "train" if partition is None else _name("partition", partition), ids, list(ids)
        if rows.store != self:
            raise InputError(f"these rows are in {rows.store}, not in {self}")
        if partition not in (None, rows.partition):
            raise InputError(f"these rows are in partition {rows.partition!r}, not {partition!r}")
        return rows.partition, rows.ids, list(Ids(rows._stored))

    def _reader(self, meta: BatchMeta, columns: list[str] | None) -> Callable[[list[str] | None], Batch]:
        """A `get` that can be repeated, for all or some of its columns, whatever has been written since."""
        partition, ids, stored = self._rows(meta, None)
        found, payloads = self._ask(m.Get(partition, stored, meta.columns if columns is None else columns))
        fixed = [None if payload is None else memoryview(payload).toreadonly() for payload in payloads]
        return lambda only: unchecked_batch(chunks.gather(found, ids, fixed, only), ids, meta.info)

    def _write(self, batch: Batch, partition: str, deadline: float | None, *, add: bool) -> dict[str, Any]:
        """Returns the lengths of the columns."""
        packed = chunks.Packed(batch)
        put = m.Put(partition, list(batch.ids), packed.kinds, packed.sizes.tobytes(), _groups(batch), add)
        put.sampled = _sampled(batch)
        with self._link.session() as session:
            while isinstance((answer := session.ask(put, packed.pieces, deadline))[0], m.Waiting):
                session.wait(put, deadline)
                put.wait = 0.0
            if isinstance(answer[0], m.Found):
                with contextlib.suppress(StoreError):  # this put is done; lost rows are for readers to report
                    _compact(session, [answer])
        return {
            name: packed.sizes[:, number, 0] if kind.form in ("ragged", "nested") else None
            for number, (name, kind) in enumerate(packed.kinds.items())
        }


def _compact(session: Session, answers: list[tuple[Any, Sequence[Any]]]) -> None:
    """Copy the few rows that keep a large chunk alive. Writers do it, since the ledger reads no payload."""
    while answers:
        found, payloads = answers.pop()
        for batch in chunks.batches(found, payloads) if isinstance(found, m.Found) else ():
            packed = chunks.Packed(batch)
            put = m.Put(found.partition, list(batch.ids), packed.kinds, packed.sizes.tobytes())
            put.replacing = found.chunks[0]
            answers.append(session.ask(put, packed.pieces))


def _groups(batch: Batch) -> list[m.Group] | None:
    if m.GROUP not in batch:
        return None
    column = batch[m.GROUP]
    keys = column.tolist() if isinstance(column, Tensor) else column
    keys = [key.item() if getattr(key, "ndim", None) == 0 else key for key in keys]
    return [key if type(key) is int and abs(key) < 2**63 else repr(key) for key in keys]


def _sampled(batch: Batch) -> m.Sampled | None:
    names = [name for name in (m.PROMPT, m.RESPONSE) if name in batch]
    if not ((names or m.GROUP in batch) and (calls := sampled.calls(batch.ids))):
        return None
    return m.Sampled(calls, {name: _checksums(batch[name]) for name in names}, batch.ids.lineage())


def _checksums(column: Column) -> list[int]:
    """Of each row's token ids, whatever their dtype."""
    if isinstance(column, list):
        return [zlib.crc32(ascii(cell).encode()) for cell in column]
    values = column.values if isinstance(column, Ragged) else column
    offsets = column.offsets.tolist() if isinstance(column, Ragged) else range(len(column) + 1)
    tokens = np.ascontiguousarray(values.detach().to("cpu", torch.int64).numpy())
    return [zlib.crc32(tokens[start:stop].ravel().data) for start, stop in pairwise(offsets)]


def _claim(
    task: Any, columns: Any, rows: Any, tokens: Any, by: Any, groups: Any, group_size: Any, partition: Any
) -> m.Claim:
    given = {"rows": rows, "tokens": tokens, "groups": groups, "group_size": group_size}
    amounts: dict[str, Any] = {
        name: min(whole_number(name, value, 1), 2**62) for name, value in given.items() if value is not None
    }
    if not amounts or (
        amounts.keys() != {"groups", "group_size"} and not amounts.keys() <= {"rows", "tokens"}
    ):
        raise InputError(f"a claim needs rows, tokens or both, or else groups and group_size, not {amounts}")
    columns = _names("columns", columns)
    by = columns[:1] if by is None else counted_columns(by)
    if tokens and not by:
        raise InputError("a token budget needs `by`: the ragged columns whose lengths count")
    return m.Claim(_name("partition", partition), _name("task", task), columns, by=by, **amounts)


def _settings(max_bytes: int | None, attempts: int) -> m.Settings:
    limit = None if max_bytes is None else min(whole_number("max_bytes", max_bytes, 1), 2**62)
    return m.Settings(limit, min(whole_number("attempts", attempts, 1), 2**62))


def _name(what: str, name: Any) -> str:
    if not isinstance(name, str):
        raise InputError(f"{what} must be a string, not {reprlib.repr(name)}")
    return str(name)


def _names(what: str, names: Any) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InputError(f"{what} must be a list of names, not {reprlib.repr(names)}")
    return [_name(f"each of {what}", name) for name in names]
