"""Where one more turn delays the end of its batch the least.

A turn ends after its own steps plus the work that shares its engine. A soft maximum of those ends is a sum over
engines of their *cost*: (their turns' `risk`, summed) * exp(their `work`, summed). A turn goes where it adds least.
Of two engines with equal work and the risks 0.9 and 0.1, a short turn (risk 0, work 0.1) adds nine times as much to
the first, so it goes to the second: work is kept away from the turns that are likely to end a batch.
"""

import math
from collections.abc import Iterator
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailrace.rollout.core.lengths import CHANCES, Floats
from tailrace.rollout.core.policies.speeds import Speeds
from tailrace.rollout.core.records import EngineState, Turn
from tailrace.rollout.engine import Costs

FILL = 0.92  # the share of a cache that starts may fill; the rest is for growth
SOFTNESS = 0.2  # the soft maximum's unit, as a share of the time left
FORESIGHT = 0.4  # the share of the steps left over which work counts; the rest may yet be moved
LATER = 0.5  # the weight of each batch, relative to the one before it
PAYBACK = 2  # an interruption must save its prefill this many times over, since the saving is a guess
LATE = 0.8  # a waiting turn is late once it needs this share of the steps that all the work needs
SIBLING = 1.05  # how much worse an engine looks with a sibling on it: siblings tend to be long together
_HUGE = 100  # the largest exponent, so that nothing overflows


class Estimate(NamedTuple):
    risk: float  # roughly the chance that a turn ends its batch
    work: float  # the time that it adds to its engine's steps, in the soft maximum's unit
    left: int  # tokens, expected


class Review(NamedTuple):
    """The estimates of all unfinished turns. Each array has a row for each turn."""

    estimates: dict[Turn, Estimate]
    engine: NDArray[np.int64]  # one past the last for a turn that waits
    batch: NDArray[np.int64]  # 0 is the next that its call delivers
    size: NDArray[np.int64]
    left: Floats  # tokens, with a column for each of `CHANCES`
    risk: Floats
    work: Floats
    prefill: Floats  # in the same unit as work


class Placement:
    def __init__(self, engines: list[EngineState]) -> None:
        self.booked: dict[Turn, tuple[int, Estimate]] = {}  # the running turns, and their engines' indices
        self._engines, self.specs = engines, [engine.specs for engine in engines]
        # Measured costs are noisy, so all engines get the median, and their progress tells them apart.
        costs = [specs.costs for specs in self.specs] or [Costs()]
        step, sequence, token, prefill = np.median(list(map(astuple, costs)), axis=0)
        self._costs = Costs(step=max(step, 1e-12), sequence=sequence, token=token, prefill=prefill)
        self._speeds = Speeds(engines, self._costs)
        self._capacity = [FILL * (engine.specs.max_tokens or math.inf) for engine in engines]
        self._largest = max(self._capacity, default=0.0)  # the capacity of the largest usable engine
        # For each engine. `_free` is in tokens, and `_room` in turns.
        self._risk, self._work, self._free, self._room = np.zeros((4, len(engines)))
        self._weight, self._slowness = np.ones((2, len(engines)))  # an engine's weight is exp(its work)
        self._prefill = 0.0  # of one token, in the same unit as work

    def read_all(self) -> None:
        """Read every engine's free capacity and progress."""
        self._speeds.read()
        for engine in self._engines:
            self.read(engine)
        usable = (engine.index for engine in self._engines if engine.running or engine.room > 0)
        self._largest = max((self._capacity[index] for index in usable), default=0.0)

    def read(self, engine: EngineState) -> None:
        self._room[engine.index] = engine.room
        self._free[engine.index] = self._capacity[engine.index] - engine.tokens

    def fits(self, turn: Turn, engine: EngineState) -> bool:
        # A turn that is too large for every engine still runs, alone.
        free = self._capacity[engine.index] - engine.tokens
        return engine.room > 0 and min(turn.size, self._largest) <= free

    def book(self, turn: Turn, index: int, estimate: Estimate) -> None:
        """Count a turn towards an engine's cost and capacity."""
        self.booked[turn] = index, estimate
        self._add(index, estimate.risk, estimate.work)
        self._room[index] -= 1
        self._free[index] -= turn.size

    def unbook(self, turn: Turn) -> None:
        if turn in self.booked:
            index, estimate = self.booked.pop(turn)
            self._add(index, -estimate.risk, -estimate.work)

    def place(self, turn: Turn, estimate: Estimate, siblings: list[int]) -> EngineState | None:
        """The best engine with room for a turn, whose siblings went to the engines `siblings`."""
        work = estimate.work + self._read_work(turn) if turn.cached and not turn.length else estimate.work
        while True:
            cost = self._added_cost(turn.size, estimate.risk, work)
            if siblings:
                cost[siblings] *= SIBLING
            engine = self._engines[cost.argmin()]
            if cost[engine.index] == math.inf:
                return None
            if self.fits(turn, engine):
                return engine
            self.read(engine)  # its turns have grown since it was last read, so choose again

    def review(self, turns: list[Turn], left: Floats) -> Review:
        """Turn the forecasts of all unfinished turns into estimates, and book the running ones anew."""
        costs, count = self._costs, len(self._engines)
        engine = np.array([turn.running_on.index if turn.running_on else count for turn in turns])
        batch = np.array([turn.group.due - turn.group.call.formed for turn in turns]).clip(0, 16)
        size = np.array([turn.size for turn in turns])
        shares = LATER ** np.arange(batch.max() + 1) * (np.bincount(batch) > 0)
        # The steps that each batch has left: the 4-norm of its turns' steps is close to their expected maximum.
        longest = np.minimum(np.bincount(batch, np.square(left * left) @ CHANCES) ** 0.25, left.max())
        horizon = longest @ shares / shares.sum()
        steps = np.minimum(left, FORESIGHT * horizon)
        work = (steps * (costs.sequence + costs.token * (size[:, None] + steps / 2))) @ CHANCES
        unit = SOFTNESS * (costs.step * horizon + work.sum() / count)
        work /= unit
        self._prefill = costs.prefill / unit
        risk = np.exp((costs.step / unit * (left - longest[batch, None])).clip(-_HUGE, 0)) @ CHANCES
        risk *= shares[batch] / np.bincount(batch, risk)[batch]
        expected = (left @ CHANCES).round().astype(int)
        estimates = dict(
            zip(turns, map(Estimate, risk.tolist(), work.tolist(), expected.tolist()), strict=True)
        )

        self.booked = {
            turn: (turn.running_on.index, estimate) for turn, estimate in estimates.items() if turn.running_on
        }
        self._slowness = self._speeds.slowness()
        self._risk = np.bincount(engine, risk, count)[:count].astype(float)
        self._work = np.bincount(engine, work, count)[:count] * self._slowness
        self._work += (self._slowness - 1) * costs.step * horizon / unit
        self._weight = np.exp(np.minimum(self._work, _HUGE))
        return Review(estimates, engine, batch, size, left, risk, work, costs.prefill * size / unit)

    def moves(self, review: Review) -> Iterator[tuple[Turn, EngineState]]:
        """When nothing waits: each running turn that would cost less on another engine, where it is booked."""
        roomy = np.flatnonzero((self._room > 0) & (self._free >= review.size.min()))
        if not len(roomy):
            return
        moved = np.minimum(review.work + PAYBACK * review.prefill, _HUGE)
        # A shortlist, tried against the engine with the least work and the one with the least risk.
        best = roomy[[self._weight[roomy].argmin(), (self._weight * self._risk)[roomy].argmin()], None]
        added = self._weight[best] * ((self._risk[best] + review.risk) * np.exp(moved) - self._risk[best])
        gains = self._saved_cost(review.engine, review.risk, review.work) - added.min(axis=0)
        turns = list(review.estimates)
        misses_left = 32 + len(turns) // 8  # bounds the time spent on a shortlist that does not pay
        for row in np.argsort(-gains / (review.size + 1))[: (gains > 0).sum()].tolist():
            turn = turns[row]
            source, estimate = self.booked[turn]
            cost = self._added_cost(turn.size, estimate.risk, moved[row])
            target = int(cost.argmin())
            if target != source and cost[target] < self._saved_cost(source, estimate.risk, estimate.work):
                self.unbook(turn)
                self.book(turn, target, estimate)
                yield turn, self._engines[target]
            elif not (misses_left := misses_left - 1):
                return

    def preemptions(self, review: Review) -> Iterator[Turn]:
        """When caches are full: the running turns that should wait in place of ones that are late."""
        capacity, size, left = sum(self._capacity) / FILL, review.size, review.left
        if capacity == math.inf:
            return
        expected, running = left @ CHANCES, review.engine < len(self._engines)
        # In steps: `drain` is what all the work needs on full engines, and `refill` the prefill of a whole cache.
        cached = ((left * (size[:, None] + left / 2)) @ CHANCES).sum()
        drain = max(cached / capacity, expected.sum() / (self._room.sum() + running.sum() + 1))
        refill = self._costs.prefill * capacity / len(self._engines) / self._costs.step
        urgency = expected - review.batch * left.max()
        order = urgency.argsort()
        late = order[(~running & (expected > LATE * drain))[order]][::-1]
        # A turn that is about to finish is not worth interrupting.
        early = order[(running & (expected > PAYBACK * refill))[order]]
        # The least urgent running turns are paired with the most urgent late ones, by the cache that they hold.
        partners = size[late].cumsum().searchsorted(size[early].cumsum() - size[early], side="right")
        turns = list(review.estimates)
        for row, partner in zip(early, partners, strict=True):
            if partner == len(late) or urgency[late[partner]] - urgency[row] <= LATE * PAYBACK * refill:
                return
            yield turns[row]

    def _read_work(self, turn: Turn) -> Floats:
        """The prefill of an agent's new turn on each engine, as work.

        Of 1,500 tokens with 1,000 cached, its own engine reads 500. Another is charged 500 + `PAYBACK` * 1,000,
        so the turn moves only to escape more load than that. A first turn's prompt is wherever a sibling has run.
        """
        tokens = np.full(len(self._engines), turn.size + (PAYBACK - 1) * turn.cached)
        holders = [turn] if turn.engine >= 0 else turn.group.turns
        tokens[[one.engine for one in holders if one.engine >= 0]] = turn.size - turn.cached
        work: Floats = self._prefill * tokens
        return work

    def _add(self, index: int, risk: float, work: float) -> None:
        self._risk[index] = max(self._risk[index] + risk, 0)
        self._work[index] += work * self._slowness[index]
        self._weight[index] = math.exp(min(self._work[index], _HUGE))

    def _added_cost(self, size: int, risk: float, work: float | Floats) -> Floats:
        """What a turn would add to the sum on each engine; infinite where it has no room."""
        growth = math.exp(min(work, _HUGE)) if isinstance(work, float) else np.exp(work.clip(0, _HUGE))
        cost: Floats = self._weight * (self._risk * (growth - 1) + risk * growth)
        cost[(self._room <= 0) | (self._free < min(size, self._largest))] = math.inf
        return cost

    def _saved_cost(
        self, index: int | NDArray[np.int64], risk: float | Floats, work: float | Floats
    ) -> Floats:
        """What leaving would take off the sum, for one turn or for arrays of them."""
        before = self._risk[index]
        saved: Floats = self._weight[index] * (before - (before - risk) * np.exp(-work))
        return saved
