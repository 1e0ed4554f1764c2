"""Ways to put rows into parts. Each returns the part of every row.

A part is a rank or a micro-batch. Rows have `costs`, which should add up to a part's `level`, and `sizes`, which
must fit in its `room`. Every tie has a fixed winner, so all ranks reach the same result.
"""

from bisect import bisect_right, insort
from heapq import heapify, heappop, heappush, heapreplace

import numpy as np

from tailrace.balance.result import Ints


def totals(values: Ints, parts: Ints, count: int) -> Ints:
    """The sum of `values` in each of `count` parts."""
    sums = np.zeros(count, np.int64)
    np.add.at(sums, parts, values)
    return sums


def ascending(values: Ints) -> Ints:
    """A stable argsort of values that are not negative."""
    # numpy sorts 16-bit keys by radix, in linear time.
    return np.argsort(values.astype(np.uint16) if values.max(initial=0) < 2**16 else values, kind="stable")


def descending(values: Ints) -> Ints:
    return ascending(values.max(initial=0) - values)


def lightest_first(costs: Ints, levels: Ints, sizes: Ints, rooms: Ints) -> Ints:
    """Give every part a row, then each further row to the part furthest below its level that has room.

    `costs` descend. A row that fits nowhere overfills the part with the most room.
    """
    count = len(levels)
    if len(costs) <= count:
        return np.arange(len(costs))
    parts = list(range(count))
    free = (rooms - sizes[:count]).tolist()
    # One integer holds both load and part, which compares much faster than a tuple.
    heap = [load * count + part for part, load in enumerate((costs[:count] - levels).tolist())]
    heapify(heap)
    full: list[tuple[int, int]] = []  # parts that had no room for a row, the roomiest first
    for cost, size in zip(costs[count:].tolist(), sizes[count:].tolist(), strict=True):
        while full and -full[0][0] >= size:
            heappush(heap, heappop(full)[1])
        while heap and free[part := heap[0] % count] < size:
            heappush(full, (-free[part], heappop(heap)))
        if not heap:
            heap.append(heappop(full)[1])
            part = heap[0] % count
        heapreplace(heap, heap[0] + cost * count)
        free[part] -= size
        parts.append(part)
    return np.array(parts, np.int64)


def first_fit(sizes: Ints, room: int) -> Ints:
    """Fill one part after another, always with the largest row that fits. Tight, but not even."""
    waiting: dict[int, list[int]] = {}
    for row, size in enumerate(sizes.tolist()):
        waiting.setdefault(size, []).append(row)
    left = sorted(waiting)
    parts = [0] * len(sizes)
    part, free = 0, room
    while left:
        place = bisect_right(left, free) - 1
        if place < 0:
            part, free, place = part + 1, room, -1
        size = left[place]
        parts[waiting[size].pop()] = part
        free -= size
        if not waiting[size]:
            del left[place]
    return np.array(parts, np.int64)


def differencing(costs: Ints, count: int, *, equal: bool) -> Ints:
    """Karmarkar and Karp's method: merge the two most uneven partitions, heavy to light, until one is left.

    In two parts, 8 7 6 5 4 become the differences 8-7, 6-5, 4-1 and 3-1: sums of 16 and 14.
    `costs` descend. With `equal`, every run of `count` rows is spread over different parts.
    """

    def entry(piles: list[tuple[int, int, int]]) -> tuple[int, int, int, int, list[tuple[int, int, int]]]:
        load, rows, leader = piles[-1]
        return (piles[0][0] if len(piles) == count else 0) - load, -load, -rows, -leader, piles

    # A partition lists its non-empty piles, lightest first. A pile is (load, rows, the row that names it).
    # The heap gives the partition with the widest gap between its heaviest and lightest parts first.
    singles = [(cost, 1, row) for row, cost in enumerate(costs.tolist())]
    run = count if equal else 1
    heap = [entry(sorted(singles[start : start + run])) for start in range(0, len(singles), run)]
    heapify(heap)
    follows = []  # (row, leader): the pile that `row` led was merged into that of `leader`
    while len(heap) > 1:
        few, many = sorted((heappop(heap)[-1], heappop(heap)[-1]), key=len)
        shared = max(len(few) + len(many) - count, 0)
        for place, (load, rows, leader) in enumerate(reversed(many[:shared])):
            follows.append((few[place][2], leader))
            few[place] = (few[place][0] + load, few[place][1] + rows, leader)
        del many[:shared]
        for pile in few:
            insort(many, pile)
        heappush(heap, entry(many))
    parts = [0] * len(singles)
    for part, (_, _, leader) in enumerate(heap[0][-1]):
        parts[leader] = part
    for row, leader in reversed(follows):
        parts[row] = parts[leader]
    return np.array(parts, np.int64)
