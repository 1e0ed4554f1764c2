"""Which rank each row goes to: loads as even as a plan's, reached from where the rows are. No I/O."""

from bisect import bisect_right, insort
from math import inf

import numpy as np
from numpy.typing import NDArray

from tailrace.balance import plan
from tailrace.batch.indices import Ints

Floats = NDArray[np.float64]
Held = list[tuple[float, int]]  # a rank's rows as (cost, row), ascending


def targets(costs: Floats, homes: Ints, ranks: int, tolerance: float) -> Ints:
    """Rows leave `homes` only until no rank is more than `tolerance` above the heaviest of a fresh plan.

    Ranks that hold [5, 4, 3] and [6] have 9 each in a fresh plan, so the 3 moves and the rest stay.
    """
    fresh = plan(np.zeros(len(costs), np.int64), ranks=ranks, cost=lambda _: costs)
    planned = np.repeat(np.arange(ranks), fresh.sizes.ravel())[fresh.inverse]
    limit = np.bincount(planned, costs, ranks).max() * (1 + tolerance)
    repaired = _repair(costs, homes, ranks, limit)
    return _relabel(costs, homes, planned, ranks) if repaired is None else repaired


def _repair(costs: Floats, homes: Ints, ranks: int, limit: float) -> Ints | None:
    """Relieve the heaviest rank until it is within `limit`. None if no single trade helps it any more."""
    result, loads = homes.copy(), np.bincount(homes, costs, ranks)
    mean = loads.mean()
    held: list[Held] = [[] for _ in range(ranks)]
    order = np.argsort(costs, kind="stable")[np.count_nonzero(costs == 0) :]  # rows that cost nothing stay
    for cost, row, home in zip(costs[order].tolist(), order.tolist(), homes[order].tolist(), strict=True):
        held[home].append((cost, row))

    def move(item: tuple[float, int], source: int, target: int) -> None:
        del held[source][bisect_right(held[source], item) - 1]
        insort(held[target], item)
        loads[source] -= item[0]
        loads[target] += item[0]
        result[item[1]] = target

    for _ in range(4 * len(costs) + 1):
        heavy, light = int(loads.argmax()), int(loads.argmin())
        if loads[heavy] <= limit:
            return result
        # The largest row that the one can spare and the other has room for: few rows, and no token too many.
        if fit := bisect_right(held[heavy], (float(min(loads[heavy] - mean, limit - loads[light])), inf)):
            move(held[heavy][fit - 1], heavy, light)
            continue
        for other in np.argsort(loads, kind="stable").tolist():
            if trade := _trade(held[heavy], held[other], loads[heavy], loads[other], limit):
                for item, source, target in zip(trade, (heavy, other), (other, heavy), strict=False):
                    move(item, source, target)
                break
        else:
            break
    return None


def _trade(heavy: Held, light: Held, high: float, low: float, limit: float) -> Held:
    """A row to give, and perhaps one to take back, that bring both ranks closest to `limit`, or nothing."""
    gives = np.array([cost for cost, _ in heavy])[:, None]
    takes = np.array([0, *(cost for cost, _ in light)])
    # Each row has three candidates to take back: the two around an even split, and the smallest that keeps the
    # light rank within the limit. Of equally good trades, the one that moves the least wins.
    near = np.searchsorted(takes, gives - [(high - low) / 2, (high - low) / 2, limit - low]) - [1, 0, 0]
    near = near.clip(0, len(light))
    shift = gives - takes[near]
    worst = np.maximum(np.maximum(high - shift, low + shift), limit)
    best = np.lexsort(((gives + takes[near]).ravel(), worst.ravel()))[0]
    if worst.flat[best] >= high * (1 - 1e-12):
        return []
    return [heavy[best // 3], *([light[near.flat[best] - 1]] if near.flat[best] else [])]


def _relabel(costs: Floats, homes: Ints, planned: Ints, ranks: int) -> Ints:
    """Give each part of a plan to a rank that holds much of it already."""
    pairs, which = np.unique(planned * ranks + homes, return_inverse=True)
    owners: dict[int, int] = {}
    free = set(range(ranks))
    for pair in pairs[np.argsort(-np.bincount(which, costs), kind="stable")].tolist():
        part, home = divmod(pair, ranks)
        if part not in owners and home in free:
            owners[part] = home
            free.remove(home)
    rest = iter(sorted(free))
    labels = np.array([owners[part] if part in owners else next(rest) for part in range(ranks)])
    return np.where(costs > 0, labels[planned], homes)
