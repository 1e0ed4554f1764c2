"""Evening out parts by swapping and moving rows, many pairs of parts at a time."""

import numpy as np

from tailrace.balance.packing import ascending, totals
from tailrace.balance.result import Ints

# Effort is bounded by counting, since a clock would make ranks disagree.
_ROUNDS = 48
_PASSES = 4  # over all rows
_EXTRA_ROWS = 100_000  # visited beyond those passes, so that small problems get more of them


def exchange(parts: Ints, costs: Ints, levels: Ints, sizes: Ints, rooms: Ints, *, goal: int) -> Ints:
    """Trade rows until no part costs over `goal` more than its level, or no trade helps.

    A heavy part (giver) hands a row to a light one (taker), for a cheaper row or for none.
    No trade empties a part or takes its sizes beyond its room.
    """
    count = len(levels)
    loads = totals(costs, parts, count) - levels
    if count == 1 or loads.max() <= goal:
        return parts
    by_cost = ascending(costs)
    state = _Parts(parts[by_cost], costs[by_cost], sizes[by_cost], loads, rooms - totals(sizes, parts, count))
    partners = 2
    takers_left = (_PASSES + _EXTRA_ROWS // len(parts)) * count
    for turn in range(_ROUNDS):
        givers = min(int((state.loads > goal).sum()), max(count // (partners + 1), 1))
        if not givers or takers_left <= 0:
            break
        takers = min(givers * partners, count - givers)
        takers_left -= takers
        trades = state.trade(givers, takers, turn)
        if not trades and takers == count - 1:
            break
        # While most givers find a trade, a few partners each are enough.
        partners = max(partners // 2, 2) if 4 * trades > 3 * givers else min(2 * partners, count)
    traded = np.empty_like(parts)
    traded[by_cost] = state.parts
    return traded


class _Parts:
    """Rows in ascending cost, with each part's load and free room."""

    def __init__(self, parts: Ints, costs: Ints, sizes: Ints, loads: Ints, free: Ints) -> None:
        self.parts, self.loads, self.free = parts, loads, free
        # Row -1 stands for no row: swapping with it is a move.
        self.costs, self.sizes = np.append(costs, 0), np.append(sizes, 0)
        self.largest_so_far = np.maximum.accumulate(self.sizes)

    def trade(self, givers: int, takers: int, turn: int) -> int:
        """Share the lightest parts among the heaviest, and make each giver's best trade. Count them."""
        parts, costs, sizes, loads, free = self.parts, self.costs, self.sizes, self.loads, self.free
        rows, count = len(parts), len(loads)
        by_load = np.argsort(-loads, kind="stable")
        heavy, light = by_load[:givers], by_load[: -takers - 1 : -1]
        giver_of = np.full(count, -1)
        giver_of[light] = heavy[(np.arange(takers) + turn) % givers]

        # An offer is a row that a taker would give back, or none.
        back = np.flatnonzero(giver_of[parts] >= 0)
        taker = np.concatenate([parts[back], light])
        back = np.concatenate([back, np.full(takers, -1)])
        giver = giver_of[taker]
        gap = loads[giver] - loads[taker]

        # The ideal row to give halves the gap, if the taker has room for that.
        ideal = np.searchsorted(costs[:-1], costs[back] + gap // 2, side="right")
        room = sizes[back] + free[taker]
        too_big = np.flatnonzero(self.largest_so_far[ideal] > room)
        ideal[too_big] = np.searchsorted(self.largest_so_far, room[too_big], side="right")

        # The giver's nearest rows on either side of the ideal are tried.
        held = np.flatnonzero(np.isin(parts, heavy, kind="table"))
        held = held[ascending(parts[held])]
        above = np.searchsorted(parts[held] * rows + held, giver * rows + ideal)
        given = held[np.stack([above - 1, above]).clip(0, len(held) - 1)]
        moved, grown = costs[given] - costs[back], sizes[given] - sizes[back]
        allowed = (parts[given] == giver) & (grown <= free[taker]) & (-grown <= free[giver])
        allowed &= (back >= 0) | (np.bincount(parts, minlength=count)[giver] > 1)
        gain = np.minimum(moved, gap - moved) * allowed

        # Each giver makes the first of its offers with the highest gain, if that is at least 1.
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
