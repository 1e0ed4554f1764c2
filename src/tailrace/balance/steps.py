"""Rows to micro-batches: as few steps as can be found, then even ranks within each step."""

from dataclasses import dataclass

import numpy as np

from tailrace.balance.exchange import exchange
from tailrace.balance.packing import ascending, descending, differencing, first_fit, lightest_first, totals
from tailrace.balance.partition import partition_groups, tolerance
from tailrace.balance.result import Ints


@dataclass(frozen=True)
class Problem:
    lengths: Ints
    costs: Ints
    groups: Ints | None
    ranks: int
    cap: int  # the most tokens in a micro-batch
    min_steps: int
    step_multiple: int
    equal_rows: bool

    def owners(self, weights: Ints) -> Ints:
        """Each row's rank, so that the ranks' weights are even."""
        return partition_groups(weights, self.groups, self.ranks, equal=self.equal_rows)

    def allowed(self, steps: int) -> int:
        """The first number of steps from `steps` on that the caller accepts."""
        return -(-max(steps, self.min_steps) // self.step_multiple) * self.step_multiple


def fewest_steps(lengths: Ints, ranks: int, cap: int) -> int:
    """A lower bound: the tokens must fit, and rows over half the cap cannot share a micro-batch."""
    batches = max(-(-int(lengths.sum()) // cap), int((lengths > cap // 2).sum()))
    return -(-batches // ranks)


class StepPacker:
    """Packs pools of rows. All rows are one pool that the ranks share, unless `owners` gives each a rank."""

    def __init__(self, problem: Problem, owners: Ints | None) -> None:
        self.problem = problem
        self.lengths, self.costs, self.cap = problem.lengths, problem.costs, problem.cap
        rows, ranks = descending(self.costs), problem.ranks
        if owners is None:
            self.pools = [rows]
        else:
            ends = np.cumsum(np.bincount(owners, minlength=ranks))
            self.pools = np.split(rows[ascending(owners[rows])], ends[:-1])
        self.width = ranks // len(self.pools)  # the ranks that share a pool

    def assign(self) -> tuple[Ints, int]:
        """Each row's micro-batch, as rank * steps + step, and the number of steps."""
        allowed = self.problem.allowed
        steps = allowed(max(fewest_steps(self.lengths[rows], self.width, self.cap) for rows in self.pools))
        packed = self._pack(steps)
        if packed is None:
            # First fit always works. Fewer steps than it needs are sought by bisection.
            tight = [first_fit(self.lengths[rows], self.cap) for rows in self.pools]
            low, steps = steps, allowed(max(int(parts.max(initial=0)) for parts in tight) // self.width + 1)
            while (middle := allowed((low + steps) // 2)) < steps and middle > low:
                if (attempt := self._pack(middle, tight)) is None:
                    low = middle
                else:
                    steps, packed = middle, attempt
            packed = packed or self._pack(steps, tight)
        assert packed is not None
        batches = np.empty_like(self.lengths)
        levels = self._levels(steps)
        for pool, (rows, parts) in enumerate(zip(self.pools, packed, strict=True)):
            batches[rows] = pool * steps + self._arrange(rows, parts, levels)
        return batches, steps

    def _levels(self, steps: int) -> Ints:
        """The cost that each micro-batch of a pool should have.

        A step lasts at least as long as its costliest row, so the other ranks get that much work too.
        What remains is shared evenly by the other steps. A row of 10 and eleven of 2, on two ranks in three
        steps, are 16 for each rank: levels of 10, 3 and 3.
        """
        floors = np.zeros(steps, np.int64)
        for rows in self.pools:
            leading = self.costs[rows[:: self.width][:steps]]
            floors[: len(leading)] = np.maximum(floors[: len(leading)], leading)
        remaining = -(-int(self.costs.sum()) // self.problem.ranks) - (np.cumsum(floors) - floors)
        share = (-(-remaining // np.arange(steps, 0, -1))).min()
        return np.repeat(np.maximum(floors, share), self.width)

    def _pack(self, steps: int, tight: list[Ints] | None = None) -> list[Ints] | None:
        """Each pool's rows in micro-batches within the cap, or None. `tight` is a packing to fall back on."""
        levels = self._levels(steps)
        count = len(levels)
        caps = np.full(count, self.cap)
        packed = []
        for pool, rows in enumerate(self.pools):
            lengths = self.lengths[rows]
            parts = lightest_first(self.costs[rows], levels, lengths, caps)
            # With the cap as each part's level, trading tokens until none is above it makes the rows fit.
            parts = exchange(parts, lengths, caps, np.zeros_like(lengths), caps, goal=0)
            if totals(lengths, parts, count).max() > self.cap:
                if tight is None or tight[pool].max() >= count:
                    return None
                parts = _fill_empty(tight[pool], count)
            packed.append(parts)
        return packed

    def _arrange(self, rows: Ints, parts: Ints, levels: Ints) -> Ints:
        """Even out a pool's micro-batches, let like ones share a step, and deal each step to the ranks."""
        costs, count = self.costs[rows], len(levels)
        goal = max(-(-int(costs.sum() - levels.sum()) // count), 0) + tolerance(int(levels[-1]))
        parts = exchange(parts, costs, levels, self.lengths[rows], np.full(count, self.cap), goal=goal)
        loads = totals(costs, parts, count)
        by_load = np.lexsort((-np.bincount(parts, minlength=count), -loads))
        ranks = differencing(loads[by_load], self.width, equal=True) if self.width > 1 else 0
        places = np.empty(count, np.int64)
        places[by_load] = ranks * (count // self.width) + np.arange(count) // self.width
        return places[parts]


def _fill_empty(parts: Ints, count: int) -> Ints:
    """Move rows that share a part into the unused parts, which are the last ones."""
    first_rows = np.unique(parts, return_index=True)[1]
    spare = np.delete(np.arange(len(parts)), first_rows)[: count - len(first_rows)]
    filled = parts.copy()
    filled[spare] = len(first_rows) + np.arange(len(spare))
    return filled
