"""The policy `tail`: oldest batch first, likely-long samples first, and equal work left on every engine."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tailrace.rollout.policies.base import Lightest, Policy, Waiting
from tailrace.rollout.policies.lengths import Lengths
from tailrace.rollout.records import Group, Sample, Slot

FILL = 0.9  # of a cache; the rest is for growth
PAYBACK = 6  # a move takes this many times its prefill off an engine


class Tail(Policy):
    def __init__(self, slots: list[Slot]) -> None:
        super().__init__(slots)
        self._lengths = Lengths()
        self._waiting = Waiting()
        self._left: dict[Sample, float] = {}  # of each sample that waits
        self._work: defaultdict[Slot, float] = defaultdict(float)
        self._booked: dict[Sample, float] = {}
        self._lightest = Lightest(slots, lambda slot: (_full(slot), self._work[slot]))
        self._next_review = self._patience = 0

    def put(self, groups: list[Group]) -> None:
        for group in groups:
            for sample, left in self._lengths.remaining(group).items():
                self._wait(sample, left)

    def put_back(self, sample: Sample) -> None:
        self._wait(sample, self._lengths.remaining(sample.group)[sample])

    def left(self, sample: Sample, slot: Slot) -> None:
        if sample.finish_reason is not None:
            self._lengths.learn(sample)
            self._patience -= 1
        self._work[slot] -= self._booked.pop(sample, 0.0)
        self._lightest.touch(slot)

    def starts(self) -> Iterator[tuple[Sample, Slot]]:
        while sample := self._waiting.peek():
            if _full(slot := self._lightest.get()):
                return
            self._book(sample, slot, self._left.pop(sample))
            yield self._waiting.pop(), slot
            self._waiting.pass_turn(sample.group.job)
        self._left.clear()

    def moves(self) -> Iterable[Sample]:
        if self.generated < self._next_review and self._patience > 0:
            return ()
        groups = {sample.group: None for sample in self._booked if sample.wanted}
        self._patience = (len(self._booked) + len(self.slots)) // 8 + 1
        self._next_review = self.generated + sum(slot.tokens for slot in self.slots) // 32 + len(self.slots)
        self._work.clear()
        self._booked.clear()
        for group in groups:
            for sample, left in self._lengths.remaining(group).items():
                if sample.slot is not None:
                    self._book(sample, sample.slot, left)
        self._lightest.rebuild()
        return () if self._waiting.peek() else self._balance()

    def _wait(self, sample: Sample, left: float) -> None:
        self._left[sample] = left
        self._waiting.push(sample, (sample.group.due, -left, sample.index))

    def _book(self, sample: Sample, slot: Slot, left: float) -> None:
        costs = self.slots[0].specs.costs
        self._booked[sample] = left * (costs.sequence + costs.token * (sample.size + left / 2))
        self._work[slot] += self._booked[sample]

    def _balance(self) -> list[Sample]:
        moves = []
        prefill = self.slots[0].specs.costs.prefill
        targets = sorted((self._work[slot], slot.index) for slot in self.slots if not _full(slot))
        for slot in sorted(self.slots, key=self._work.__getitem__, reverse=True) if targets else ():
            for sample in slot.running:
                work, cost = self._booked.get(sample, 0.0), prefill * sample.size
                least, index = targets[0]
                if work > PAYBACK * cost and least + work + cost < 0.8 * self._work[slot]:
                    heapq.heapreplace(targets, (least + work + cost, index))
                    self._work[slot] -= self._booked.pop(sample)
                    moves.append(sample)
        return moves


def _full(slot: Slot) -> bool:
    return slot.room <= 0 or slot.tokens > FILL * (slot.specs.max_tokens or math.inf)
