"""The policy `tail`, which keeps engines from waiting for a few long answers.

Samples wait here until an engine has room: the oldest batch first, then the likely-long, then one of each
group before a second of any, so that the first show how long their siblings are. `lengths` forecasts what each
has left, `speeds` finds slow engines, and `loads` says where each sample goes.

A review renews all forecasts, and interrupts the running samples for which that pays: to move them when nothing
waits, and otherwise to make way for longer ones. It reads every sample, so it comes only after a fixed share of
them has changed. A survey reads only the engines, and takes back what has overflowed a cache.
"""

from collections.abc import Iterable, Iterator

from tailrace.rollout.policies.base import Policy, Waiting
from tailrace.rollout.policies.lengths import Lengths
from tailrace.rollout.policies.loads import Loads, Stake
from tailrace.rollout.records import Group, Sample, Slot

GROWTH = 32  # a review or a survey is due when the caches have grown by one part in this many
TURNOVER = 4  # and a review when one sample in this many has come or gone


class Tail(Policy):
    def __init__(self, slots: list[Slot]) -> None:
        super().__init__(slots)
        self._lengths = Lengths()
        self._loads = Loads(slots)
        self._waiting = Waiting()
        self._stakes: dict[Sample, Stake] = {}  # of every unfinished sample
        self._usual = Stake(1.0, 0.0, 0)  # stands in until a sample's first review
        self._stops: list[Sample] = []
        self._targets: dict[Sample, Slot] = {}  # of the samples that are being stopped in order to move
        self._moved: list[tuple[Sample, Slot]] = []
        self._blocked = False  # the first in line fits nowhere
        self._outdated = False  # an engine is new, or has come back with other specs
        self._next_review = self._next_survey = 0  # in tokens generated
        self._patience = 0  # how many samples may come or go before a review

    def put(self, groups: list[Group]) -> None:
        for group in groups:
            for sample in group.samples:
                self._stakes[sample] = self._usual
                self._wait(sample)
            self._patience -= len(group.samples)
        self._blocked = False

    def put_back(self, sample: Sample) -> None:
        if target := self._targets.pop(sample, None):
            self._moved.append((sample, target))
        else:
            self._wait(sample)

    def left(self, sample: Sample, slot: Slot) -> None:
        self._loads.unbook(sample)
        self._loads.read(slot)
        self._blocked = False
        if sample.finish_reason is not None or not sample.wanted:
            self._stakes.pop(sample, None)
            self._targets.pop(sample, None)
            self._patience -= 1
            if sample.wanted and sample.group.unfinished == 1:
                self._lengths.learn(sample.group)

    def changed(self, slot: Slot) -> None:
        self._blocked, self._next_survey = False, 0
        self._outdated |= self._loads.specs[slot.index : slot.index + 1] != [slot.specs]

    def starts(self) -> Iterator[tuple[Sample, Slot]]:
        if self._outdated:
            booked, self._loads = self._loads.booked, Loads(self.slots)
            self._loads.booked, self._patience, self._outdated = booked, 0, False
        if self._moved:
            yield from self._arrivals()
        if not self._loads.booked and not self._waiting.peek():
            self._stakes.clear()
            self._patience = 0
            return
        if self._patience <= 0 or self.generated >= self._next_review:
            self._review()
        elif self.generated >= self._next_survey or not self._loads.booked:
            self._survey()
        siblings: dict[Group, list[int]] = {}
        while not self._blocked and (sample := self._waiting.peek()):
            stake, taken = self._stakes[sample], siblings.setdefault(sample.group, [])
            if slot := self._loads.place(sample, stake, taken):
                self._loads.book(sample, slot.index, stake)
                taken.append(slot.index)
                if len(taken) == len(self.slots):
                    taken.clear()
                yield self._waiting.pop(), slot
                self._waiting.pass_turn(sample.group.job)
            else:
                self._blocked = True

    def moves(self) -> Iterable[Sample]:
        stops, self._stops = self._stops, []
        return stops

    def _wait(self, sample: Sample) -> None:
        self._waiting.push(sample, (sample.group.due, -self._stakes[sample].left, sample.index))

    def _arrivals(self) -> Iterator[tuple[Sample, Slot]]:
        moved, self._moved = self._moved, []
        for sample, slot in moved:
            if sample.wanted and self._loads.fits(sample, slot):
                self._loads.book(sample, slot.index, self._stakes[sample])
                yield sample, slot
            elif sample.wanted:
                self._wait(sample)
            self._loads.read(slot)

    def _survey(self) -> None:
        self._loads.survey()
        self._blocked = False
        self._next_survey = self.generated + self._interval()
        for slot in self.slots:
            # The engine has evicted these, and would read them in again and again as it gains a little room.
            if slot.specs.max_tokens and slot.tokens > slot.specs.max_tokens:
                staying = [sample for sample in slot.running if not sample.stopping]
                tokens = sum(sample.size for sample in staying)
                while tokens > slot.specs.max_tokens and len(staying) > 1:
                    tokens -= staying[-1].size
                    self._stops.append(staying.pop())

    def _review(self) -> None:
        self._survey()
        # A shell may note that a sample has finished some time before it reports that it has left.
        groups = list({one.group: None for one in self._stakes if one.wanted and one.finish_reason is None})
        if not groups:
            self._loads.booked.clear()
            return
        samples, left = self._lengths.forecast(groups)
        review = self._loads.review(samples, left)
        self._stakes = review.stakes
        self._usual = review.stakes[samples[-1]]._replace(left=0)
        self._waiting.clear()
        for sample in samples:
            if sample.slot is None:
                self._wait(sample)
        running = len(self._loads.booked)
        backlog = max(len(samples) - sum(slot.specs.max_sequences for slot in self.slots), 0)
        self._patience = (len(samples) + len(self.slots)) // TURNOVER + backlog // 2 + 1
        interval = self._interval() * len(samples) // running if running else 0
        self._next_review = self.generated + max(
            interval, GROWTH * (len(samples) + 2 * backlog + len(self.slots))
        )
        if running < len(samples):
            self._stops += self._loads.make_way(review)
        elif not self._stops and not any(sample.stopping for sample in samples):
            self._targets = dict(self._loads.balance(review))
            self._stops += self._targets

    def _interval(self) -> int:
        return sum(slot.tokens for slot in self.slots) // GROWTH + GROWTH * len(self.slots)
