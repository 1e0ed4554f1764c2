"""The placements that other systems use."""

from collections import deque
from collections.abc import Iterator

from tailrace.rollout.policies.base import Lightest, Policy, Waiting
from tailrace.rollout.records import Group, Sample, Slot


class Contiguous(Policy):
    """Each engine gets a block of neighbours at once, and queues what it cannot run."""

    def __init__(self, slots: list[Slot]) -> None:
        super().__init__(slots)
        self._placed: deque[tuple[Sample, Slot]] = deque()
        self._first = 0

    def order(self, groups: list[Group]) -> list[Sample]:
        return [sample for group in groups for sample in group.samples]

    def put(self, groups: list[Group]) -> None:
        samples, engines = self.order(groups), len(self.slots)
        blocks = min(engines, len(samples))
        for place, sample in enumerate(samples):
            self._placed.append(
                (sample, self.slots[(self._first + place * blocks // len(samples)) % engines])
            )
        self._first += blocks  # or a trickle of replacements would all land on the first engines

    def put_back(self, sample: Sample) -> None:
        self._placed.append((sample, self.slots[sample.engine]))

    def starts(self) -> Iterator[tuple[Sample, Slot]]:
        while self._placed:
            sample, slot = self._placed.popleft()
            while not slot.up:
                self._first += 1
                slot = self.slots[self._first % len(self.slots)]
            if sample.wanted:
                yield sample, slot


class Tiled(Contiguous):
    """Blocks again, but of the prompts repeated without interleaving, so that siblings part."""

    def order(self, groups: list[Group]) -> list[Sample]:
        return sorted(super().order(groups), key=lambda sample: sample.index)


class LeastInFlight(Policy):
    """Each sample goes to the engine with the fewest, and waits here while all are full."""

    def __init__(self, slots: list[Slot]) -> None:
        super().__init__(slots)
        self._waiting = Waiting()
        self._lightest = Lightest(slots, lambda slot: (not slot.up, slot.room <= 0, len(slot.running)))

    def put(self, groups: list[Group]) -> None:
        for group in groups:
            for sample in group.samples:
                self.put_back(sample)

    def put_back(self, sample: Sample) -> None:
        self._waiting.push(sample, sample.group.number)

    def left(self, sample: Sample, slot: Slot) -> None:
        self._lightest.touch(slot)

    def changed(self, slot: Slot) -> None:
        self._lightest.touch(slot)

    def starts(self) -> Iterator[tuple[Sample, Slot]]:
        while (sample := self._waiting.peek()) and (slot := self._lightest.get()).room > 0:
            yield self._waiting.pop(), slot
            self._waiting.pass_turn(sample.group.job)


class Queue(LeastInFlight):
    """Engines pull from one shared queue, `prompts` whole groups at a time, whenever they have room."""

    def __init__(self, slots: list[Slot], prompts: int = 1) -> None:
        super().__init__(slots)
        self._prompts = prompts

    def starts(self) -> Iterator[tuple[Sample, Slot]]:
        while first := self._waiting.peek():
            slot, job = self._lightest.get(), first.group.job
            if slot.running and slot.room < self._prompts * job.samples:
                return
            groups: set[Group] = set()
            while (sample := self._waiting.peek()) and sample.group.job is job:
                groups.add(sample.group)
                if len(groups) > self._prompts:
                    break
                yield self._waiting.pop(), slot
            self._waiting.pass_turn(job)
