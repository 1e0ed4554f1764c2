"""One task's way through a partition.

Each row is in one state: it lacks a column, or is ready, held, done or failed. The queue is kept up to date as
rows are written, so that a claim costs the same however many rows are stored.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np

from tailrace.errors import InputError
from tailrace.store.messages import GROUP, LENGTH, Claim, Granted, Group, Progress, Readers
from tailrace.store.table import Table

_LACKS = "it lacks a column"  # how the reason starts for the one failure that a later write undoes


@dataclass(eq=False)
class Lease:
    """The rows of one claim. All the ranks that read a dataset hold them together."""

    slots: dict[int, None]
    granted: Granted
    readers: Readers | None
    joined: set[int] = field(default_factory=set)
    finished: int = 0


class Task:
    def __init__(self, name: str, table: Table) -> None:
        self.name, self.table = name, table
        self.columns: frozenset[str] | None = None  # as last claimed
        self.group_size: int | None = None
        self.ready: OrderedDict[int, Group] = OrderedDict()
        self.held: dict[int, Lease] = {}
        self.done: set[int] = set()
        self.failed: dict[int, str] = {}
        self.attempts: dict[int, int] = {}
        self.leases: dict[Lease, None] = {}
        self.acknowledged = 0
        self.enqueues = 0  # how often rows with its columns were written or came back, for `waits`
        self._members: dict[Group, dict[int, None]] = {}  # the ready rows of each group
        self._whole: OrderedDict[Group, None] = OrderedDict()  # the groups that have `group_size` ready rows

    @property
    def lacking(self) -> int:
        return len(self.table.slots) - len(self.ready) - len(self.held) - len(self.done) - len(self.failed)

    def is_lacking(self, slot: int) -> bool:
        return not (slot in self.ready or slot in self.held or slot in self.done or slot in self.failed)

    def need(self, columns: frozenset[str], group_size: int | None) -> None:
        """Rebuild the queue if a claim asks for something else than the last did."""
        if (columns, group_size) != (self.columns, self.group_size):
            self.columns, self.group_size = columns, group_size
            self._dequeue(list(self.ready))
            self.enqueue(list(self.table.slots.values()))

    def enqueue(self, slots: list[int], *, first: bool = False) -> None:
        """Make ready those of these rows that were lacking, and now have the columns."""
        if self.columns is None:
            return
        if self.group_size:  # a put may have moved a ready row to another group
            groups = self.table.groups
            self._dequeue([slot for slot in slots if self.ready.get(slot) != groups.get(slot)])
        slots = self.table.having(slots, self.columns)
        self.enqueues += bool(slots)
        for slot in slots if self.failed else ():
            if self.failed.get(slot, "").startswith(_LACKS):
                del self.failed[slot]
        slots = list(filter(self.is_lacking, slots))
        for slot in reversed(slots) if first else slots:
            self.ready[slot] = self.table.groups.get(slot) if self.group_size else None
            if first:
                self.ready.move_to_end(slot, last=False)
        for slot in slots if self.group_size else ():
            if (group := self.ready[slot]) is not None:
                members = self._members.setdefault(group, {})
                members[slot] = None
                if len(members) == self.group_size:
                    self._whole[group] = None
                    self._whole.move_to_end(group, last=not first)

    def choose(self, claim: Claim) -> tuple[list[int], bool]:
        """The next rows, and whether they fill the claim."""
        if claim.groups:
            groups = list(islice(self._whole, claim.groups))
            members = (islice(self._members[group], self.group_size) for group in groups)
            return list(chain.from_iterable(members)), len(groups) == claim.groups
        most = claim.rows or len(self.ready) + 1
        if not claim.tokens:
            return list(islice(self.ready, most)), len(self.ready) >= most
        count = 64
        while True:  # look at twice as many each time, so that the cost follows the claim and not the queue
            slots = list(islice(self.ready, min(count, most)))
            lengths = self.table.read(slots, claim.by)[..., LENGTH]
            if (lengths < 0).any():
                raise InputError(f"a token budget needs ragged columns, but by={claim.by} names another")
            totals = lengths.sum(axis=1).cumsum()
            fitting = int(np.searchsorted(totals, claim.tokens, side="right"))
            if fitting < len(slots) or fitting == most:
                return slots[: max(fitting, 1)], True  # a row over the budget goes alone
            if len(slots) < count:
                return slots, bool(slots) and int(totals[-1]) == claim.tokens
            count *= 2

    def hold(self, slots: list[int], granted: Granted, readers: Readers | None) -> Lease:
        lease = Lease(dict.fromkeys(slots), granted, readers)
        self._dequeue(slots)
        self.held.update(dict.fromkeys(slots, lease))
        self.leases[lease] = None
        return lease

    def shared_leases(self, readers: Readers | None) -> list[Lease]:
        """The leases that the ranks of one dataset share, oldest first."""
        return [one for one in self.leases if one.readers == readers] if readers else []

    def acknowledge(self, lease: Lease) -> list[int]:
        slots = self._end(lease)
        self.done.update(slots)
        self.acknowledged += len(slots)
        return slots

    def give_back(self, lease: Lease, reason: str | None, most_attempts: int) -> None:
        slots = self._end(lease)
        if reason is not None:
            for slot in slots:
                self.attempts[slot] = self.attempts.get(slot, 0) + 1
                if self.attempts[slot] >= most_attempts:
                    self.failed[slot] = reason
        self.enqueue(slots, first=True)

    def fail_lacking(self, slot: int, other: str) -> None:
        self.failed[slot] = f"{_LACKS}, and task {other!r} failed on it"

    def fail_broken_groups(self) -> None:
        reason = f"the partition ended with fewer than {self.group_size} rows of its {GROUP}"
        self.failed.update(dict.fromkeys(self.ready, reason))
        self._dequeue(list(self.ready))

    def forget(self, slots: list[int]) -> None:
        self._dequeue(slots)
        self.done.difference_update(slots)
        for slot in slots if self.held or self.failed or self.attempts else ():
            self.failed.pop(slot, None)
            self.attempts.pop(slot, None)
            if lease := self.held.pop(slot, None):
                del lease.slots[slot]

    def stats(self) -> dict[str, object]:
        failed = dict(zip(self.table.named(self.failed), self.failed.values(), strict=True))
        counts = {"lacking": self.lacking, "ready": len(self.ready), "claimed": len(self.held)}
        return {**counts, "acknowledged": self.acknowledged, "failed": failed}

    def progress(self) -> Progress:
        ids = self.table.ids
        failed = {ids[slot]: reason for slot, reason in self.failed.items()}
        attempts = {ids[slot]: count for slot, count in self.attempts.items()}
        return Progress(self.acknowledged, self.table.named(sorted(self.done)), failed, attempts)

    def resume(self, progress: Progress) -> None:
        self.acknowledged = progress.acknowledged
        self.failed = dict(zip(self.table.find(list(progress.failed)), progress.failed.values(), strict=True))
        self.done = set(self.table.find(progress.done)) - self.failed.keys()
        slots = self.table.find(list(progress.attempts))
        self.attempts = dict(zip(slots, progress.attempts.values(), strict=True))

    def _end(self, lease: Lease) -> list[int]:
        del self.leases[lease]
        for slot in lease.slots:
            del self.held[slot]
        return list(lease.slots)

    def _dequeue(self, slots: list[int]) -> None:
        for slot in slots:
            if (group := self.ready.pop(slot, None)) is not None:
                members = self._members[group]
                del members[slot]
                if len(members) < (self.group_size or 0) or not members:
                    self._whole.pop(group, None)
                if not members:
                    del self._members[group]
