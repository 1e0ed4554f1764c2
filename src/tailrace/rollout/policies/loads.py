"""What is at stake on each engine, and so where one more sample does the least harm.

A sample ends after its own steps plus the work that shares its engine. A soft maximum of those ends is then a sum
over engines: (its samples' `risk`, summed) * exp(their `work`, summed). Keeping that sum low evens out work among
equals, and keeps work away from the samples that are likely to end a batch.
"""

import math
from collections.abc import Iterator
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailrace.rollout.engine import Costs
from tailrace.rollout.policies.lengths import CHANCES, Floats
from tailrace.rollout.policies.speeds import Speeds
from tailrace.rollout.records import Sample, Slot

FILL = 0.92  # the share of a cache that starts may fill; the rest is for growth
SOFTNESS = 0.2  # the soft maximum's unit, as a share of the time left
FORESIGHT = 0.4  # the share of the steps left over which work counts; the rest may yet be moved
LATER = 0.5  # what a batch weighs against the one before it
PAYBACK = 2  # an interruption must save its prefill this many times over, since the saving is a guess
LATE = 0.8  # a waiting sample is late once it needs this share of the steps that all the work needs
SIBLING = 1.05  # how much worse an engine looks with a sibling on it: siblings tend to be long together
_HUGE = 100  # the largest exponent, so that nothing overflows


class Stake(NamedTuple):
    risk: float  # roughly the chance that a sample ends its batch
    work: float  # the time that it adds to its engine's steps, in the soft maximum's unit
    left: int  # tokens, expected


class Review(NamedTuple):
    """Every unfinished sample, with a row for each in the arrays."""

    stakes: dict[Sample, Stake]
    slot: NDArray[np.int64]  # one past the last for a sample that waits
    batch: NDArray[np.int64]  # 0 is the next that its job delivers
    size: NDArray[np.int64]
    left: Floats
    risk: Floats
    work: Floats
    prefill: Floats  # in the same unit as work


class Loads:
    def __init__(self, slots: list[Slot]) -> None:
        self.booked: dict[Sample, tuple[int, Stake]] = {}  # the running samples, and their slots' indices
        self._slots, self.specs = slots, [slot.specs for slot in slots]
        # Measured costs are noisy, so all engines get the median, and their progress tells them apart.
        costs = [slot.specs.costs for slot in slots] or [Costs()]
        step, sequence, token, prefill = np.median(list(map(astuple, costs)), axis=0)
        self._costs = Costs(step=max(step, 1e-12), sequence=sequence, token=token, prefill=prefill)
        self._speeds = Speeds(slots, self._costs)
        self._capacity = [FILL * (slot.specs.max_tokens or math.inf) for slot in slots]
        self._largest = max(self._capacity, default=0.0)
        self._risk, self._work, self._free, self._room = np.zeros((4, len(slots)))
        self._weight, self._slowness = np.ones((2, len(slots)))  # the weight is exp(work)

    def survey(self) -> None:
        """Read every engine's free capacity and progress."""
        self._speeds.read()
        for slot in self._slots:
            self.read(slot)
        usable = (self._capacity[slot.index] for slot in self._slots if slot.running or slot.room > 0)
        self._largest = max(usable, default=0.0)

    def read(self, slot: Slot) -> None:
        self._room[slot.index] = slot.room
        self._free[slot.index] = self._capacity[slot.index] - slot.tokens

    def fits(self, sample: Sample, slot: Slot) -> bool:
        # One that is too large for every engine still runs, alone.
        return slot.room > 0 and min(sample.size, self._largest) <= self._capacity[slot.index] - slot.tokens

    def book(self, sample: Sample, index: int, stake: Stake) -> None:
        self.booked[sample] = index, stake
        self._add(index, stake.risk, stake.work)
        self._room[index] -= 1
        self._free[index] -= sample.size

    def unbook(self, sample: Sample) -> None:
        if sample in self.booked:
            index, stake = self.booked.pop(sample)
            self._add(index, -stake.risk, -stake.work)

    def place(self, sample: Sample, stake: Stake, siblings: list[int]) -> Slot | None:
        """The best engine with room for a sample, whose siblings went to the engines `siblings`."""
        while True:
            harm = self._harm(sample.size, stake.risk, stake.work)
            if siblings:
                harm[siblings] *= SIBLING
            slot = self._slots[harm.argmin()]
            if harm[slot.index] == math.inf:
                return None
            if self.fits(sample, slot):
                return slot
            self.read(slot)  # its samples have grown

    def review(self, samples: list[Sample], left: Floats) -> Review:
        """Turn the forecasts of all unfinished samples into stakes, and book the running ones anew."""
        costs, engines = self._costs, len(self._slots)
        slot = np.array([sample.slot.index if sample.slot else engines for sample in samples])
        batch = np.array([sample.group.due - sample.group.job.formed for sample in samples]).clip(0, 16)
        size = np.array([sample.size for sample in samples])
        shares = LATER ** np.arange(batch.max() + 1) * (np.bincount(batch) > 0)
        # The steps that each batch has left: a high norm is close to the expected maximum.
        longest = np.minimum(np.bincount(batch, np.square(left * left) @ CHANCES) ** 0.25, left.max())
        horizon = longest @ shares / shares.sum()
        steps = np.minimum(left, FORESIGHT * horizon)
        work = (steps * (costs.sequence + costs.token * (size[:, None] + steps / 2))) @ CHANCES
        unit = SOFTNESS * (costs.step * horizon + work.sum() / engines)
        work /= unit
        risk = np.exp((costs.step / unit * (left - longest[batch, None])).clip(-_HUGE, 0)) @ CHANCES
        risk *= shares[batch] / np.bincount(batch, risk)[batch]
        expected = (left @ CHANCES).round().astype(int)
        stakes = dict(zip(samples, map(Stake, risk.tolist(), work.tolist(), expected.tolist()), strict=True))

        self.booked = {sample: (sample.slot.index, stake) for sample, stake in stakes.items() if sample.slot}
        self._slowness = self._speeds.slowness()
        self._risk = np.bincount(slot, risk, engines)[:engines].astype(float)
        self._work = np.bincount(slot, work, engines)[:engines] * self._slowness
        self._work += (self._slowness - 1) * costs.step * horizon / unit
        self._weight = np.exp(np.minimum(self._work, _HUGE))
        return Review(stakes, slot, batch, size, left, risk, work, costs.prefill * size / unit)

    def balance(self, review: Review) -> Iterator[tuple[Sample, Slot]]:
        """When nothing waits: the moves that pay. Each is booked."""
        roomy = np.flatnonzero((self._room > 0) & (self._free >= review.size.min()))
        if not len(roomy):
            return
        burden = np.minimum(review.work + PAYBACK * review.prefill, _HUGE)
        # A shortlist, tried against the engine with the least work and the one with the least at stake.
        best = roomy[[self._weight[roomy].argmin(), (self._weight * self._risk)[roomy].argmin()], None]
        harms = self._weight[best] * ((self._risk[best] + review.risk) * np.exp(burden) - self._risk[best])
        gains = self._relief(review.slot, review.risk, review.work) - harms.min(axis=0)
        samples = list(review.stakes)
        patience = 32 + len(samples) // 8
        for row in np.argsort(-gains / (review.size + 1))[: (gains > 0).sum()].tolist():
            sample = samples[row]
            source, stake = self.booked[sample]
            harm = self._harm(sample.size, stake.risk, burden[row])
            target = int(harm.argmin())
            if target != source and harm[target] < self._relief(source, stake.risk, stake.work):
                self.unbook(sample)
                self.book(sample, target, stake)
                yield sample, self._slots[target]
            elif not (patience := patience - 1):
                return

    def make_way(self, review: Review) -> Iterator[Sample]:
        """When caches are full: the running samples that should wait in place of ones that are late."""
        capacity, size, left = sum(self._capacity) / FILL, review.size, review.left
        if capacity == math.inf:
            return
        expected, running = left @ CHANCES, review.slot < len(self._slots)
        # In steps: all the work on full engines, and the prefill of a whole cache.
        cached = ((left * (size[:, None] + left / 2)) @ CHANCES).sum()
        drain = max(cached / capacity, expected.sum() / (self._room.sum() + running.sum() + 1))
        refill = self._costs.prefill * capacity / len(self._slots) / self._costs.step
        urgency = expected - review.batch * left.max()
        order = urgency.argsort()
        late = order[(~running & (expected > LATE * drain))[order]][::-1]
        # One that is about to finish makes way by itself.
        early = order[(running & (expected > PAYBACK * refill))[order]]
        # The two are paired off by the tokens that they hold.
        partners = size[late].cumsum().searchsorted(size[early].cumsum() - size[early], side="right")
        samples = list(review.stakes)
        for row, partner in zip(early, partners, strict=True):
            if partner == len(late) or urgency[late[partner]] - urgency[row] <= LATE * PAYBACK * refill:
                return
            yield samples[row]

    def _add(self, index: int, risk: float, work: float) -> None:
        self._risk[index] = max(self._risk[index] + risk, 0)
        self._work[index] += work * self._slowness[index]
        self._weight[index] = math.exp(min(self._work[index], _HUGE))

    def _harm(self, size: int, risk: float, work: float) -> Floats:
        """What a sample would add to the sum on each engine; infinite where it has no room."""
        growth = math.exp(min(work, _HUGE))
        harm = self._weight * (self._risk * (growth - 1) + risk * growth)
        harm[(self._room <= 0) | (self._free < min(size, self._largest))] = math.inf
        return harm

    def _relief(self, index: Any, risk: Any, work: Any) -> Any:
        """What leaving would take off the sum, for one sample or for arrays of them."""
        return self._weight[index] * (self._risk[index] - (self._risk[index] - risk) * np.exp(-work))
