"""Which rows have which columns, and which task holds them. It does no I/O and reads no clock.

A request takes effect whole or not at all. One that must wait is answered `Waiting`, and the shell around the
ledger asks again when something has changed. Payloads are opaque: a chunk is held while a row points into it.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic

import numpy as np

from tailrace._checks import some
from tailrace.errors import ExhaustedError, FormatError, InputError, StoreError, TailraceError
from tailrace.store import messages as m
from tailrace.store.messages import BYTES, CHUNK, LENGTH, POSITION, Answer, Ints, P
from tailrace.store.table import Table
from tailrace.store.task import Lease, Task

SLACK = 64 * 2**20  # chunks may hold this, plus twice the live bytes, before sparse ones are compacted
_DONE, _CELLS = (m.Done(), ()), m.Kind("cells")


@dataclass(eq=False)
class Partition:
    table: Table
    tasks: dict[str, Task] = field(default_factory=dict)
    declared: list[str] = field(default_factory=list)
    sealed: bool = False

    def failed_bytes(self, tasks: Iterable[str]) -> int:
        """The size of the rows that any of these tasks failed on."""
        slots = {slot for name in tasks if name in self.tasks for slot in self.tasks[name].failed}
        return int(self.table.places[list(slots)][..., BYTES].sum()) if slots else 0


@dataclass(slots=True)
class Chunk(Generic[P]):
    """One put's payload. It is "live" as far as rows still point into it, and sparse once under half is."""

    payload: P
    table: Table
    slots: Ints
    size: int
    live_bytes: int
    live_places: int


class Ledger(Generic[P]):
    def __init__(self, settings: m.Settings) -> None:
        self.settings = settings
        self.partitions: dict[str, Partition] = {}
        self.chunks: dict[int, Chunk[P]] = {}
        self.live_bytes = self.held_bytes = 0
        self.claims: dict[Hashable, tuple[Partition, Task, Lease]] = {}
        self._sparse: dict[int, None] = {}
        self._last_chunk = 0
        self._last_kinds: dict[str, m.Kind] = {}  # for a get of no rows, where the partition has none either

    def handle(self, request: m.Request, payloads: Sequence[P] = (), owner: Hashable = None) -> Answer[P]:
        """Answer a request from `owner`, who has one claim at most."""
        try:
            match request:
                case m.GetStats():
                    return m.Stats(self._stats()), ()
                case m.Snapshot():
                    return self._snapshot()
                case m.Finish():
                    return self._finish(owner, request)
            return self._in_partition(request, payloads, owner)
        except TailraceError as error:
            return m.refusal(error), ()

    def abandon(self, owner: Hashable) -> None:
        if owner in self.claims:
            self._finish(owner, m.Finish(False, "its claimant died"))

    def _in_partition(self, request: m.InPartition, payloads: Sequence[P], owner: Hashable) -> Answer[P]:
        name = request.partition
        partition = self.partitions.get(name) or self.partitions.setdefault(name, Partition(Table(name)))
        table = partition.table
        try:
            match request:
                case m.Put():
                    return self._put(partition, request, payloads)
                case m.Get():
                    return self._get(table, request)
                case m.Claim():
                    return self._claim(partition, request, owner), ()
                case m.Drop():
                    self._free(partition, [table.slots[id] for id in set(request.ids) if id in table.slots])
                case m.Declare():
                    partition.declared = request.tasks
                    self._free_finished(partition, list(table.slots.values()))
                case m.Seal():
                    partition.sealed = True
                case m.Clear():
                    self._free(partition, list(table.slots.values()))
                    partition.tasks, partition.declared, partition.sealed = {}, [], False
                case m.Restore():
                    self._restore(partition, request.state)
            return _DONE
        finally:  # a partition exists only while there is something to remember of it
            if not (table.slots or partition.tasks or partition.declared or partition.sealed):
                del self.partitions[name]

    # Rows

    def _put(self, partition: Partition, put: m.Put, payloads: Sequence[P]) -> Answer[P]:
        table, ids = partition.table, put.ids
        sizes = m.ints(put.sizes, len(ids), len(put.columns), 2)
        if len(set(ids)) < len(ids) or (put.groups is not None and len(put.groups) != len(ids)):
            raise FormatError("a put needs unique ids, and a group for each or for none")
        if sizes.size and (sizes.max() >= 2**40 or sizes[..., 1].min() < 0):
            raise FormatError("a put has a size that is out of range")
        table.samples.check(put)
        size = int(sizes[..., 1].sum())
        new = [] if put.replacing else [id for id in ids if id not in table.slots]
        if new and not put.add:
            table.find(new)  # raises
        if new and (waiting := self._wait_for_room(partition, new, size)):
            return waiting, ()
        self._last_kinds.update(put.columns)
        if not payloads or not ids:
            return _DONE

        places = np.empty((len(ids), len(put.columns), 4), np.int64)
        self._last_chunk += 1
        places[..., CHUNK] = self._last_chunk
        places[..., POSITION] = np.arange(len(ids))[:, None]
        places[..., LENGTH:] = sizes
        if put.replacing:
            self._move(table, put, places, payloads[0])
            return self._next_sparse()
        slots = table.add(new)
        table.describe(put.columns)
        if len(new) < len(ids):
            slots = table.find(ids)
            self._release(table.read(slots, put.columns))
        table.write(slots, put.columns, places)
        self._keep(payloads[0], table, slots, size, size, len(ids) * len(put.columns))
        table.samples.note(put)
        if put.groups is not None:
            table.groups.update(zip(slots, put.groups, strict=True))
        for task in partition.tasks.values():
            task.enqueue(slots)
        return self._next_sparse()

    def _wait_for_room(self, partition: Partition, new: list[str], size: int) -> m.Waiting | None:
        limit = self.settings.max_bytes
        if partition.sealed:
            raise InputError(f"partition {partition.table.name!r} is sealed, but rows {some(new)} are new")
        if limit is None or self.live_bytes + size <= limit:
            return None
        if size > limit:
            raise InputError(f"a put of {size:,} bytes can never fit a store of {limit:,}: split the batch")
        reason = f"room for {size:,} bytes, in a store that has {self.live_bytes:,} of {limit:,}"
        failed = sum(one.failed_bytes(one.tasks) for one in self.partitions.values())
        if not failed:
            return m.Waiting(reason)
        kept = sum(one.failed_bytes(one.declared) for one in self.partitions.values())
        reason += (
            f"; {failed:,} bytes are of rows that a task failed on: stats() names them, drop() frees them"
        )
        return m.Waiting(reason, stuck=kept + size > limit)

    def _move(self, table: Table, put: m.Put, places: Ints, payload: P) -> None:
        """Finish a compaction. What was dropped or rewritten while the writer copied it stays as it is now."""
        rows = [row for row, id in enumerate(put.ids) if id in table.slots]
        slots = [table.slots[put.ids[row]] for row in rows]
        old = table.read(slots, put.columns)
        moved = old[..., CHUNK] == put.replacing
        if moved.any() and put.columns.keys() <= table.kinds.keys():
            self._release(old[moved])
            size, places = int(places[..., BYTES].sum()), places[rows]
            table.write(slots, put.columns, np.where(moved[..., None], places, old))
            self._keep(payload, table, slots, size, int(places[moved][:, BYTES].sum()), int(moved.sum()))

    def _keep(self, payload: P, table: Table, slots: list[int], size: int, live: int, places: int) -> None:
        if places:
            self.chunks[self._last_chunk] = Chunk(payload, table, np.array(slots), size, live, places)
            self.live_bytes += live
            self.held_bytes += size

    def _release(self, places: Ints) -> None:
        numbers, which, counts = np.unique(places[..., CHUNK], return_inverse=True, return_counts=True)
        sizes = np.zeros(len(numbers), np.int64)
        np.add.at(sizes, which.ravel(), places[..., BYTES].ravel())
        for number, count, size in zip(numbers.tolist(), counts.tolist(), sizes.tolist(), strict=True):
            if chunk := self.chunks.get(number):
                chunk.live_places -= count
                chunk.live_bytes -= size
                self.live_bytes -= size
                if not chunk.live_places:
                    self.held_bytes -= self.chunks.pop(number).size
                    self._sparse.pop(number, None)
                elif 2 * chunk.live_bytes < chunk.size:
                    self._sparse[number] = None

    def _next_sparse(self) -> Answer[P]:
        """The answer to a put: `Done`, or a sparse chunk's rows for the writer to put again, as a compaction.

        If 1 MB of a put of 100 MB is left, copying that 1 MB releases the 100. The ledger reads no payload.
        """
        slack = min(SLACK, self.settings.max_bytes or SLACK)
        if not self._sparse or self.held_bytes <= 2 * self.live_bytes + slack:
            return _DONE
        del self._sparse[number := next(iter(self._sparse))]
        table, slots = self.chunks[number].table, self.chunks[number].slots
        places = table.places[slots]
        places[places[..., CHUNK] != number] = 0
        alive = places[..., CHUNK].any(axis=1)
        return self._found(table, table.named(slots[alive].tolist()), list(table.kinds), places[alive])

    def _get(self, table: Table, get: m.Get) -> Answer[P]:
        slots, columns = table.find(get.ids), get.columns
        if columns is None:
            present = table.read(slots, table.kinds)[..., CHUNK].T
            columns = [name for name, chunks in zip(table.kinds, present, strict=True) if chunks.all()]
        columns = list(dict.fromkeys(columns))
        places = table.read(slots, columns)
        if not places[..., CHUNK].all():
            name = columns[number := int(places[..., CHUNK].all(axis=0).argmin())]
            ids = [get.ids[row] for row in np.flatnonzero(places[:, number, CHUNK] == 0)]
            raise InputError(f"rows {some(ids)} of partition {table.name!r} have no column {name!r}")
        return self._found(table, [], columns, places)

    def _found(self, table: Table, ids: list[str], names: list[str], places: Ints) -> tuple[m.Found, list[P]]:
        numbers = sorted(set(places[..., CHUNK].ravel().tolist()) - {0})
        kinds = {name: table.kinds.get(name) or self._last_kinds.get(name, _CELLS) for name in names}
        found = m.Found(table.name, ids, kinds, places[..., :LENGTH].tobytes(), numbers)
        return found, [self.chunks[number].payload for number in numbers]

    def _free(self, partition: Partition, slots: list[int]) -> None:
        if slots:
            for task in partition.tasks.values():
                task.forget(slots)
            self._release(partition.table.remove(sorted(slots)))

    def _free_finished(self, partition: Partition, slots: list[int]) -> None:
        if partition.declared and partition.tasks.keys() >= set(partition.declared):
            for name in partition.declared:
                slots = list(filter(partition.tasks[name].done.__contains__, slots))
            self._free(partition, slots)

    # Claims

    def _claim(self, partition: Partition, claim: m.Claim, owner: Hashable) -> m.Reply:
        if owner in self.claims:
            raise InputError("this connection already holds a claim")
        if bool(claim.groups) != bool(claim.group_size):
            raise InputError("groups and group_size go together")
        table, readers = partition.table, claim.readers
        task = partition.tasks[claim.task] = partition.tasks.get(claim.task) or Task(claim.task, table)
        columns = list(dict.fromkeys([*claim.columns, *claim.by]))
        task.need(frozenset(columns + [m.GROUP] * bool(claim.groups)), claim.group_size)
        joinable = (one for one in task.shared_leases(readers) if claim.rank not in one.joined)
        if not (lease := next(joinable, None)):
            slots, full = task.choose(claim)
            last = not full and partition.sealed and self._no_row_will_be_ready(partition, task)
            if not slots and last and (readers or not task.held):
                if not task.held:
                    task.fail_broken_groups()
                failed = f"; {len(task.failed):,} rows failed: see stats()" * bool(task.failed)
                raise ExhaustedError(f"task {task.name!r} has exhausted partition {table.name!r}{failed}")
            if not slots or not (full or last):
                return m.Waiting(_wanted(claim, task))
            lengths = table.read(slots, columns)[..., LENGTH].tobytes()
            lease = task.hold(slots, m.Granted(table.named(slots), columns, lengths), readers)
        lease.joined.add(claim.rank)
        self.claims[owner] = partition, task, lease
        return lease.granted

    @staticmethod
    def _no_row_will_be_ready(partition: Partition, task: Task) -> bool:
        """Whether no row is still expected to gain its columns. One that another task failed on is not.

        Tasks that have yet to start are not waited for: stages that run one after another would deadlock.
        """
        tasks = partition.tasks.values()
        for other in tasks if task.lacking else ():
            for slot in list(filter(task.is_lacking, other.failed)):
                if not any(slot in third.ready or slot in third.held for third in tasks):
                    task.fail_lacking(slot, other.name)
        return not task.lacking

    def _finish(self, owner: Hashable, finish: m.Finish) -> Answer[P]:
        if owner not in self.claims:
            raise InputError("there is no claim to finish")
        partition, task, lease = self.claims.pop(owner)
        if lease not in task.leases:
            if finish.acknowledge:
                raise StoreError(f"another rank of task {task.name!r} stopped, so the rows were given back")
        elif finish.acknowledge:
            lease.finished += 1
            if lease.finished >= (lease.readers.ranks if lease.readers else 1):
                self._free_finished(partition, task.acknowledge(lease))
        else:  # ranks that are ahead go back too, so that all start again in step
            for other in reversed(task.shared_leases(lease.readers) or [lease]):
                task.give_back(other, finish.reason if other is lease else None, self.settings.attempts)
        return _DONE

    # The whole store

    def _stats(self) -> dict[str, object]:
        partitions = {
            name: {
                "rows": len(partition.table.slots),
                "sealed": partition.sealed,
                "tasks": {name: task.stats() for name, task in partition.tasks.items()},
            }
            for name, partition in self.partitions.items()
        }
        return {
            "rows": sum(len(partition.table.slots) for partition in self.partitions.values()),
            "bytes": self.live_bytes,
            "held_bytes": self.held_bytes,
            "max_bytes": self.settings.max_bytes,
            "partitions": partitions,
        }

    def _snapshot(self) -> Answer[P]:
        partitions, payloads = [], []
        for partition in self.partitions.values():
            table = partition.table
            places = table.read(list(table.slots.values()), table.kinds)
            found, more = self._found(table, list(table.slots), list(table.kinds), places)
            tasks = {name: task.progress() for name, task in partition.tasks.items()}
            partitions.append((found, m.State(partition.sealed, partition.declared, tasks)))
            payloads += more
        return m.Contents(self.settings, partitions), payloads

    @staticmethod
    def _restore(partition: Partition, state: m.State) -> None:
        if partition.tasks:
            raise InputError(f"partition {partition.table.name!r} is in use")
        tasks = {name: Task(name, partition.table) for name in state.tasks}
        for name, task in tasks.items():
            task.resume(state.tasks[name])
        partition.tasks, partition.declared, partition.sealed = tasks, state.declared, state.sealed


def _wanted(claim: m.Claim, task: Task) -> str:
    amounts = {"rows": claim.rows, "tokens": claim.tokens, f"groups of {claim.group_size}": claim.groups}
    amount = " or ".join(f"{count:,} {unit}" for unit, count in amounts.items() if count)
    return (
        f"{amount} with the columns {sorted(task.columns or ())} for task {task.name!r} in partition "
        f"{claim.partition!r}: {len(task.ready):,} rows are ready, {task.lacking:,} lack a column, "
        f"{len(task.held):,} are claimed and {len(task.failed):,} have failed"
    )
