"""Which waiting requests may have another answer now, so that a change wakes only those."""

from collections.abc import Hashable

import msgspec

from tailrace.store import messages as m
from tailrace.store.ledger import Ledger
from tailrace.store.messages import P

ROOM = b"room"


class Waits:
    """All puts share the topic `ROOM`. Claims share one if they are equal, so that if one must wait, all must."""

    def __init__(self, ledger: Ledger[P]) -> None:
        self._partitions = ledger.partitions
        self._waiting: dict[bytes, tuple[m.Request, Hashable]] = {}

    def add(self, request: m.Request) -> bytes:
        """Note a request that was just answered `Waiting`, and return its topic."""
        topic = m.encode(msgspec.structs.replace(request, wait=0.0)) if isinstance(request, m.Claim) else ROOM
        self._waiting[topic] = request, self._fingerprint(request)
        return topic

    def changed(self) -> list[bytes]:
        """The topics to wake. They are forgotten until a request waits again."""
        topics = [
            topic for topic, (request, old) in self._waiting.items() if self._fingerprint(request) != old
        ]
        for topic in topics:
            del self._waiting[topic]
        return topics

    def _fingerprint(self, request: m.Request) -> Hashable:
        """A value that changes whenever the answer may have."""
        if not isinstance(request, m.Claim):
            return object()  # few puts wait, and a drop, a seal, a failure or a put can each end their wait
        partition = self._partitions.get(request.partition)
        if partition is None or partition.sealed:  # at the end, a task also depends on the others
            return object()
        task = partition.tasks.get(request.task)
        return task and (task, task.columns, task.group_size, task.enqueues, len(task.ready))
