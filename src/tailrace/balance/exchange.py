"""Evening out parts by swapping and moving rows, many pairs of parts at a time."""

import numpy as np

from tailrace.balance.packing import ascending, totals
from tailrace.balance.result import Ints

# Bounds the time. A clock would make ranks disagree.
_ROUNDS = 48


def exchange(parts: Ints, costs: Ints, levels: Ints, sizes: Ints, rooms: Ints, *, goal: int) -> Ints:
    """Trade rows until no part costs over `goal` more than its level, or no trade helps.

    No trade empties a part or takes its sizes beyond its room.
    """
    count = len(levels)
    loads = totals(costs, parts, count) - levels
    if count == 1 or loads.max() <= goal:
        return parts
    by_cost = ascending(costs)
    state = _Parts(parts[by_cost], costs[by_cost], sizes[by_cost], loads, rooms - totals(sizes, parts, count))
    width = count // 2
    for turn in range(_ROUNDS):
        givers = min(width, int((loads > goal).sum()))
        if not givers:
            break
        trades = state.trade(givers, turn)
        if givers == 1 and not trades:
            break
        # The fewer the givers, the more partners each one gets to choose from.
        width = min(2 * givers, count // 2) if 2 * trades > givers else givers // 2 or 1
    traded = np.empty_like(parts)
    traded[by_cost] = state.parts
    return traded


class _Parts:
    """Rows in ascending cost, with each part's load and free room."""

    def __init__(self, parts: Ints, costs: Ints, sizes: Ints, loads: Ints, free: Ints) -> None:
        self.parts, self.loads, self.free = parts, loads, free
        # Row -1 stands for no row: swapping with it is a move.
        self.costs, self.sizes = np.append(costs, 0), np.append(sizes, 0)
        self.largest_so_far = np.maximum.accumulate(sizes)

    def trade(self, givers: int, turn: int) -> int:
        """Share the other parts among the `givers` heaviest, and make each giver's best trade. Count them."""
        parts, costs, sizes, loads, free = self.parts, self.costs, self.sizes, self.loads, self.free
        rows, count = len(parts), len(loads)
        by_load = np.argsort(-loads, kind="stable")
        giver_of = np.full(count, -1)
        giver_of[by_load[: givers - 1 : -1]] = by_load[(np.arange(count - givers) + turn) % givers]

        # An offer is a row that a taker would give back, or none. Sorted offers keep the searches in cache.
        by_part = ascending(parts)
        taker = np.concatenate([parts[by_part], np.arange(count)])
        back = np.concatenate([by_part, np.full(count, -1)])
        offers = np.flatnonzero(giver_of[taker] >= 0)
        taker, back = taker[offers], back[offers]
        giver = giver_of[taker]
        gap = loads[giver] - loads[taker]

        # The ideal row to give halves the gap. The giver's nearest rows on either side of it are tried.
        ideal = np.minimum(
            np.searchsorted(costs[:-1], costs[back] + gap // 2, side="right"),
            np.searchsorted(self.largest_so_far, sizes[back] + free[taker], side="right"),
        )
        above = np.searchsorted(parts[by_part] * rows + by_part, giver * rows + ideal)
        given = by_part[np.stack([above - 1, above]).clip(0, rows - 1)]
        moved, grown = costs[given] - costs[back], sizes[given] - sizes[back]
        allowed = (parts[given] == giver) & (grown <= free[taker]) & (-grown <= free[giver])
        allowed &= (back >= 0) | (np.bincount(parts, minlength=count)[giver] > 1)
        gain = np.minimum(moved, gap - moved) * allowed

        best = np.ones(count, np.int64)
        np.maximum.at(best, giver, gain.max(axis=0))
        side, offer = np.nonzero(gain == best[giver])
        first = np.unique(giver[offer], return_index=True)[1]
        side, offer = side[first], offer[first]
        giver, taker, back = giver[offer], taker[offer], back[offer]
        loads[giver] -= moved[side, offer]
        loads[taker] += moved[side, offer]
        free[giver] += grown[side, offer]
        free[taker] -= grown[side, offer]
        parts[given[side, offer]] = taker
        parts[back[back >= 0]] = giver[back >= 0]
        return len(offer)
