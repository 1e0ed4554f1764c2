"""The order in which a stream goes through its prompts. Any position can be looked up, so resuming replays nothing.

A mixture's sources take turns as evenly as their weights allow. A source's draw number j falls at the time
(2j + 1) / weight, and the order is that of those times. With the weights a = 3 and b = 1, a's draws fall at
1/3, 1, 5/3, 7/3 and b's at 1, 3, which gives a, a, b, a, and the same again.
"""

import hashlib
import heapq
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailrace.rollout.mixtures import MixedSource
from tailrace.rollout.sources import Source


class Visit(NamedTuple):
    row: int
    epoch: int  # of the row's own source


class _Cycle:
    """One source's rows: each once in an epoch, shuffled unless `seed` is None."""

    def __init__(self, name: str, rows: range, seed: str | None) -> None:
        self.name, self.rows, self._seed = name, rows, seed
        self._shuffled: dict[int, NDArray[np.int64]] = {}

    def at(self, draw: int) -> Visit:
        epoch, row = divmod(draw, len(self.rows))
        if self._seed is None:
            return Visit(self.rows[row], epoch)
        if epoch not in self._shuffled:
            words = np.frombuffer(hashlib.blake2b(f"{self._seed} {epoch}".encode()).digest(), "<u4")
            latest = dict(list(self._shuffled.items())[-1:])  # a batch may straddle two epochs
            # RandomState is the one generator that numpy never changes, and stored states depend on it.
            self._shuffled = latest | {epoch: np.random.RandomState(words).permutation(len(self.rows))}
        return Visit(self.rows[self._shuffled[epoch][row]], epoch)


class Order:
    """The row at each position. `length` is where every source has had its `epochs`, or None for no end.

    `earlier` has the epochs that each source had in earlier streams, from which visits count on.
    """

    def __init__(
        self, source: Source, seed: str | None, epochs: int | None, earlier: Mapping[str, int]
    ) -> None:
        self.earlier = dict(earlier)
        if isinstance(source, MixedSource):
            drawn = {name: weight for name, weight in source.mixture.weights.items() if weight}
            self._cycles = [
                _Cycle(name, source.mixture.span(name), seed and f"{seed} {name!a}") for name in drawn
            ]
            weights = [Fraction(str(weight)) for weight in drawn.values()]
        else:
            self._cycles, weights = [_Cycle("", range(len(source)), seed)], [Fraction(1)]
        self._shares = [float(weight / sum(weights)) for weight in weights]
        # Whole numbers in proportion to 1 / weight, so that no rounding decides which draw comes first.
        scale = math.lcm(*(weight.numerator for weight in weights))
        self._periods = [int(scale / weight) for weight in weights]
        self.length = None if epochs is None else self._length(epochs)

    def at(self, position: int) -> Visit:
        draws, source = self._draws(position)
        row, epoch = self._cycles[source].at(draws[source])
        return Visit(row, epoch + self.earlier.get(self._cycles[source].name, 0))

    def epochs_begun(self, position: int) -> dict[str, int]:
        """How many epochs each source has begun before a position, those of earlier streams included."""
        return self.earlier | {
            cycle.name: self.earlier.get(cycle.name, 0) + math.ceil(draws / len(cycle.rows))
            for cycle, draws in zip(self._cycles, self._draws(position)[0], strict=True)
        }

    def _draws(self, position: int) -> tuple[list[int], int]:
        """How many draws each source has made before a position, and which source draws at it."""
        if len(self._cycles) == 1:
            return [position], 0
        # Start from draws that have surely been made by then, and take the last few one by one.
        draws = [max(int(share * (position - len(self._shares))) - 1, 0) for share in self._shares]
        times = sorted(self._time(source, draw) for source, draw in enumerate(draws))
        for _ in range(position - sum(draws)):
            source = times[0][1]
            draws[source] += 1
            heapq.heapreplace(times, self._time(source, draws[source]))
        return draws, times[0][1]

    def _time(self, source: int, draw: int) -> tuple[int, int]:
        """When a draw falls. Of two at the same time, the earlier source's comes first."""
        return (2 * draw + 1) * self._periods[source], source

    def _length(self, epochs: int) -> int:
        """The number of draws, of all sources, up to the last that any source needs for its epochs."""
        end, last = max(
            self._time(source, epochs * len(one.rows) - 1) for source, one in enumerate(self._cycles)
        )
        return sum(
            ((end - (source > last)) // period + 1) // 2 for source, period in enumerate(self._periods)
        )
