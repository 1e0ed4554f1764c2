"""Rows, or whole groups of rows, to ranks: the heaviest rank is made as light as can be."""

import numpy as np

from tailrace.balance.exchange import exchange
from tailrace.balance.packing import descending, differencing, lightest_first, totals
from tailrace.balance.result import Ints


def tolerance(load: int) -> int:
    """How far above its lower bound a load may be left: 0.02%."""
    return load // 5000


def partition(costs: Ints, count: int, *, equal: bool = False) -> Ints:
    """The part of every row. With `equal`, the parts' row counts differ by one at most.

    Costs 8 7 6 5 4 in two parts cannot do better than 15. `lightest_first` deals {8, 5, 4} and {7, 6}: 17 and 13.
    `exchange` looks for the trade that halves that gap, and swaps 8 for 6, which meets the bound. Where trades
    end over `tolerance` above the bound, `differencing` gives a second start, and the better result is kept.
    """
    rows = len(costs)
    if rows <= count or count == 1:
        return np.arange(rows) % count
    by_cost = descending(costs)
    costs = costs[by_cost]
    # Some part has the mean load, some part the largest row, and some part two of the count + 1 largest.
    largest = costs[0] + (costs[rows - rows // count + 1 :].sum() if equal else 0)
    bound = int(max(-(-costs.sum() // count), largest, costs[count - 1] + costs[count]))
    goal = bound + tolerance(bound)
    ones, levels = np.ones(rows, np.int64), np.zeros(count, np.int64)
    rooms = (rows + np.arange(count)) // count if equal else np.full(count, rows)

    def improved(parts: Ints) -> Ints:
        held = np.bincount(parts, minlength=count) if equal else rooms
        return exchange(parts, costs, levels, ones, held, goal=goal)

    best = improved(lightest_first(costs, levels, ones, rooms))
    if (heaviest := totals(costs, best, count).max()) > goal:
        other = improved(differencing(costs, count, equal=equal))
        best = other if totals(costs, other, count).max() < heaviest else best
    parts = np.empty_like(best)
    parts[by_cost] = best
    return parts


def partition_groups(costs: Ints, groups: Ints | None, count: int, *, equal: bool) -> Ints:
    """`partition`, with rows of the same group in one part. Groups are numbered from 0."""
    if groups is None:
        return partition(costs, count, equal=equal)
    sizes = np.bincount(groups)
    costs = totals(costs, groups, len(sizes))
    if not equal or len(np.unique(sizes)) <= 1:
        return partition(costs, count, equal=equal)[groups]
    # Row counts come first. Costs are then evened by the trades that keep those counts.
    parts = partition(sizes, count)
    mean = int(costs.sum()) // count
    rooms = totals(sizes, parts, count)
    return exchange(parts, costs, np.full(count, mean), sizes, rooms, goal=tolerance(mean))[groups]
