"""The store as its users see it, whichever transport lies below."""

import contextlib
import os
import reprlib
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal, cast

import numpy as np
import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import Tensor

from tailrace._checks import instance_of, one_of, require_ray, some, whole_number
from tailrace.batch import Batch, Ragged
from tailrace.batch.batch import need_batch, unchecked_batch
from tailrace.batch.columns import Column, counted_columns
from tailrace.batch.ids import Ids, sampling_calls
from tailrace.errors import InputError, StoreError
from tailrace.store import checkpoint, chunks, local
from tailrace.store import messages as m
from tailrace.store.claim import Claim
from tailrace.store.dataset import Dataset
from tailrace.store.link import Answer, Channel, Link, deadline_after
from tailrace.store.meta import BatchMeta, Lengths, stored_ids, with_written


class Store:
    """Rows by id in named partitions. Make one with `Store.local()` or `Store.ray()`.

    Any thread may use it, and it pickles to reach other processes. It ends when the handle that started it is
    closed, or that handle's process ends.

        with tr.Store.local() as store:
            store.put(batch)
            with store.claim("reward", columns=["response_ids"], rows=64) as meta:
                store.update(meta, score(store.get(meta)))
    """

    def __init__(self, link: Link, stop: Callable[[], None] | None = None) -> None:
        self._link, self._stop, self._process = link, stop, os.getpid()

    @staticmethod
    def local(*, max_bytes: int | None = None, attempts: int = 3) -> "Store":
        """A store for this machine: a child process, and shared memory.

        Past `max_bytes`, a put of new rows waits for room. A row fails once `attempts` of a task's claims have.
        """
        return Store(*_start("local", _settings(max_bytes, attempts)))

    @staticmethod
    def ray(*, max_bytes: int | None = None, attempts: int = 3) -> "Store":
        """As `local`, for the Ray cluster that this process is connected to."""
        return Store(*_start("ray", _settings(max_bytes, attempts)))

    @staticmethod
    def load(path: str | os.PathLike[str], *, backend: Literal["local", "ray"] = "local") -> "Store":
        """A new store with what `save` wrote. Rows that were claimed at the time are ready again."""
        with checkpoint.read(path) as (manifest, batches), contextlib.ExitStack() as unless_loaded:
            link, stop = _start(backend, manifest.settings)
            store = unless_loaded.enter_context(Store(link, stop))
            for name, partition in manifest.partitions.items():
                # Bare ids come first: that keeps their order, and columns of existing rows never wait for room.
                store.put(Batch(ids=partition.ids), name)
            for name, batch in batches:
                _write(link, batch, name, None, add=False)
            for name, partition in manifest.partitions.items():
                link.ask(m.Restore(name, partition.state), m.Done)
            unless_loaded.pop_all()
        return store

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the store as it is at one moment, with each task's progress. Others may go on using it."""
        checkpoint.write(path, *self._link.ask(m.Snapshot(), m.Contents))

    def close(self) -> None:
        """End the store, if this handle started it. On a copy of the handle this does nothing."""
        stop, self._stop = self._stop, None
        if stop and os.getpid() == self._process:
            stop()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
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
        batch, partition = need_batch("batch", batch), _name("partition", partition)
        lengths = _write(self._link, batch, partition, deadline_after(timeout), add=True)
        return BatchMeta(self, partition, batch.ids, lengths, batch.info)

    def update(self, meta: BatchMeta, batch: Batch) -> BatchMeta:
        """Write columns of `meta`'s rows, which `batch` has in any order. Rows that were freed are an error."""
        partition, _, stored = self._rows(instance_of("meta", meta, BatchMeta), None)
        if meta.ids != stored:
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
        written = _write(self._link, batch, partition, None, add=False)
        lengths = {name: None if own is None else own[order] for name, own in written.items()}
        return with_written(meta, lengths, batch.info)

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
        found, payloads = self._link.ask(m.Get(partition, list(stored), names), m.Found)
        return unchecked_batch(chunks.gather(found, ids, payloads), ids, info)

    def drop(self, rows: BatchMeta | Iterable[str], *, partition: str | None = None) -> None:
        """Free rows with all their columns. Rows that are gone already are passed over."""
        partition, _, stored = self._rows(rows, partition)
        self._link.ask(m.Drop(partition, list(stored)), m.Done)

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
        `groups` of `group_size` rows with the same value in the column `group`. Leaving the block acknowledges
        them, and an exception gives them back. Entering raises DeadlineError after `timeout` seconds.
        """
        request = _claim(
            task, columns, by, partition, rows=rows, tokens=tokens, groups=groups, group_size=group_size
        )
        return Claim(self, self._link, request, timeout)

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
        request = _claim(
            task, columns, by, partition, rows=rows, tokens=tokens, groups=groups, group_size=group_size
        )
        if not request.by:
            raise InputError("a dataset needs `by`: the ragged columns whose lengths are balanced")
        if rank is None and ranks is None:
            grouped = dist.is_available() and dist.is_initialized()
            rank, ranks = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        request.rank = whole_number("rank", rank, 0)
        ranks, cap = whole_number("ranks", ranks, request.rank + 1), _limit("max_tokens", max_tokens)
        return Dataset(partial(Claim, self, self._link, timeout=timeout), request, ranks, cap)

    def declare(self, tasks: Sequence[str], *, partition: str = "train") -> None:
        """From now on, free each row once all of `tasks` have acknowledged it."""
        self._link.ask(m.Declare(_name("partition", partition), _names("tasks", tasks)), m.Done)

    def seal(self, partition: str = "train") -> None:
        """No more rows will come. Claims get the last short batch, and after it an ExhaustedError."""
        self._link.ask(m.Seal(_name("partition", partition)), m.Done)

    def clear(self, partition: str) -> None:
        """Forget a partition: its rows, its tasks and its seal."""
        self._link.ask(m.Clear(_name("partition", partition)), m.Done)

    def stats(self) -> dict[str, Any]:
        """Rows and bytes, and each task's progress, as plain values."""
        return self._link.ask(m.GetStats(), m.Stats)[0].stats

    def _rows(self, rows: BatchMeta | Iterable[str], partition: str | None) -> tuple[str, Ids, Ids]:
        """The partition, the ids as the caller knows them, and as the store does."""
        if not isinstance(rows, BatchMeta):
            ids = Ids.of(rows)
            return "train" if partition is None else _name("partition", partition), ids, ids
        if rows.store != self:
            raise InputError(f"these rows are in {rows.store}, not in {self}")
        if partition not in (None, rows.partition):
            raise InputError(f"these rows are in partition {rows.partition!r}, not {partition!r}")
        return rows.partition, rows.ids, stored_ids(rows)


def repeatable_get(meta: BatchMeta, columns: list[str] | None) -> Callable[[list[str] | None], Batch]:
    """Fetch now. The function then gives a fresh Batch of all or some columns, whatever was written since."""
    get = m.Get(meta.partition, list(stored_ids(meta)), meta.columns if columns is None else columns)
    found, payloads = cast(Store, meta.store)._link.ask(get, m.Found)  # noqa: SLF001 (this module's class)
    fixed = [None if payload is None else payload.toreadonly() for payload in payloads]
    return lambda only: unchecked_batch(chunks.gather(found, meta.ids, fixed, only), meta.ids, meta.info)


def _start(backend: str, settings: m.Settings) -> tuple[Link, Callable[[], None]]:
    if one_of("backend", backend, ("local", "ray")) == "local":
        return local.start(settings)
    require_ray()
    from tailrace.store import cluster

    return cluster.start(settings)


def _write(link: Link, batch: Batch, partition: str, deadline: float | None, *, add: bool) -> Lengths:
    chunk = chunks.ChunkWriter(batch, partition)
    put = chunk.put
    put.groups, put.sampled, put.add = _groups(batch), _sampled(batch), add
    with link.channel() as channel:
        while isinstance((answer := channel.ask(put, chunk.pieces, deadline))[0], m.Waiting):
            channel.wait(put, deadline)  # without the payload, until there is room
            put.wait = 0.0
        with contextlib.suppress(StoreError):  # this put is done; lost rows are for readers to report
            _compact(channel, [answer])
    return chunk.lengths


def _compact(channel: Channel, answers: list[Answer]) -> None:
    """Put again the few rows that keep a large chunk alive, for as long as the ledger answers with some."""
    while answers:
        found, payloads = answers.pop()
        if isinstance(found, m.Found):
            for batch in chunks.batches(found, payloads):
                chunk = chunks.ChunkWriter(batch, found.partition)
                chunk.put.replacing = found.chunks[0]
                answers.append(channel.ask(chunk.put, chunk.pieces))


def _groups(batch: Batch) -> list[m.Group] | None:
    if m.GROUP not in batch:
        return None
    column = batch[m.GROUP]
    keys = column.tolist() if isinstance(column, Tensor) else column
    keys = [key.item() if getattr(key, "ndim", None) == 0 else key for key in keys]
    return [key if type(key) is int and abs(key) < 2**63 else repr(key) for key in keys]


def _sampled(batch: Batch) -> m.Sampled | None:
    names = [name for name in (m.PROMPT, m.RESPONSE) if name in batch]
    if not ((names or m.GROUP in batch) and (calls := sampling_calls(batch.ids))):
        return None
    return m.Sampled(calls, {name: _checksums(batch[name]) for name in names}, batch.ids.lineage())


def _checksums(column: Column) -> list[int]:
    """A CRC-32 of each row's token ids, whatever their dtype."""
    if isinstance(column, list):
        return [zlib.crc32(ascii(cell).encode()) for cell in column]
    values = column.values if isinstance(column, Ragged) else column
    offsets = column.offsets.tolist() if isinstance(column, Ragged) else range(len(column) + 1)
    tokens = np.ascontiguousarray(values.detach().to("cpu", torch.int64).numpy())
    return [zlib.crc32(tokens[start:stop].ravel().data) for start, stop in pairwise(offsets)]


def _claim(
    task: str, columns: Sequence[str], by: str | Sequence[str] | None, partition: str, **given: int | None
) -> m.Claim:
    amounts = {name: _limit(name, value) for name, value in given.items() if value is not None}
    if set(amounts) not in ({"rows"}, {"tokens"}, {"rows", "tokens"}, {"groups", "group_size"}):
        raise InputError(f"a claim needs rows, tokens or both, or else groups and group_size, not {amounts}")
    columns = _names("columns", columns)
    by = columns[:1] if by is None else counted_columns(by)
    if "tokens" in amounts and not by:
        raise InputError("a token budget needs `by`: the ragged columns whose lengths count")
    return replace(m.Claim(_name("partition", partition), _name("task", task), columns, by=by), **amounts)


def _settings(max_bytes: int | None, attempts: int) -> m.Settings:
    return m.Settings(_limit("max_bytes", max_bytes), min(whole_number("attempts", attempts, 1), m.MOST))


def _limit(name: str, value: int | None) -> int | None:
    return None if value is None else min(whole_number(name, value, 1), m.MOST)


def _name(what: str, name: object) -> str:
    return str(instance_of(what, name, str, "a string"))  # numpy's strings would not encode


def _names(what: str, names: object) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InputError(f"{what} must be a list of names, not {reprlib.repr(names)}")
    return [_name(f"each of {what}", name) for name in names]
