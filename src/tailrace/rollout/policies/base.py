"""The interface of a policy, and the two structures that policies are built from."""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tailrace.rollout.records import Group, Sample, Slot


class Policy(ABC):
    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        self.generated = 0  # tokens so far: the nearest thing to a clock

    @abstractmethod
    def put(self, groups: list[Group]) -> None:
        """Take new groups, in issue order."""

    @abstractmethod
    def put_back(self, sample: Sample) -> None:
        """Take a sample that was interrupted."""

    @abstractmethod
    def starts(self) -> Iterator[tuple[Sample, Slot]]:
        """Yield the samples to start now. Each is on its slot by the time that the next is asked for."""

    def left(self, sample: Sample, slot: Slot) -> None:  # noqa: B027
        """A sample has left a slot, finished or not."""

    def changed(self, slot: Slot) -> None:  # noqa: B027
        """A slot is new, or has gone up or down. One that is down has no room, and must get nothing."""

    def moves(self) -> Iterable[Sample]:
        """The running samples to interrupt."""
        return ()


class Waiting:
    """Samples by rank, lowest first. Jobs take turns, so that none starves."""

    def __init__(self) -> None:
        self._heaps: dict[Any, list[tuple[Any, int, Sample]]] = {}
        self._arrivals = itertools.count()

    def push(self, sample: Sample, rank: Any) -> None:
        heapq.heappush(self._heaps.setdefault(sample.group.job, []), (rank, next(self._arrivals), sample))

    def peek(self) -> Sample | None:
        while self._heaps:
            job, heap = next(iter(self._heaps.items()))
            while heap:
                if heap[0][2].wanted:
                    return heap[0][2]
                heapq.heappop(heap)
            del self._heaps[job]
        return None

    def pop(self) -> Sample:
        """Remove the sample that `peek` has just shown."""
        return heapq.heappop(next(iter(self._heaps.values())))[2]

    def clear(self) -> None:
        """Remove every sample, but remember whose turn it is."""
        self._heaps = {job: [] for job in self._heaps}

    def pass_turn(self, job: Any) -> None:
        if job in self._heaps:
            self._heaps[job] = self._heaps.pop(job)


class Lightest:
    """The slot with the least load, in logarithmic time. Call `touch` when a slot's load falls."""

    def __init__(self, slots: list[Slot], load: Callable[[Slot], Any]) -> None:
        self._slots, self._load = slots, load
        self.rebuild()

    def rebuild(self) -> None:
        self._heap = sorted((self._load(slot), slot.index) for slot in self._slots)

    def touch(self, slot: Slot) -> None:
        heapq.heappush(self._heap, (self._load(slot), slot.index))
        if len(self._heap) > 4 * len(self._slots) + 16:
            self.rebuild()

    def get(self) -> Slot:
        while True:
            noted, index = self._heap[0]
            load = self._load(self._slots[index])
            if load <= noted:
                return self._slots[index]
            heapq.heapreplace(self._heap, (load, index))
