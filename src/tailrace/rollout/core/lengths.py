"""How many tokens each turn has left, judged from its age, its siblings and earlier issues of its prompt.

The log of a length is its group's level, which is normal, plus logistic noise. A finished turn tells its
length, and a running one that it is longer than it is now. The mean and both variances come from finished groups.
An agent's turns are each judged by their age alone: a sibling's latest turn may be at any other point of its episode.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tailrace.rollout.core.records import Group, Turn

Floats = NDArray[np.float64]

REMEMBERED = 200_000  # prompts
MEMORY = 1024  # roughly how many groups the mean and the variances look back on

# A forecast is ten lengths, with the chances 1/4, 1/4, 1/4, 1/8, 1/16, ...: the long end decides when a batch ends.
_EDGES = np.array([1, 0.75, *0.5 ** np.arange(1, 9), 0])
CHANCES = -np.diff(_EDGES)
_EXCEEDED = _EDGES[1:] + CHANCES / 2  # the chance that a turn outlasts each of the ten
_LEVELS = np.linspace(-4, 4, 33, dtype=np.float32)  # a group's possible levels, in standard deviations
_SCALE = math.sqrt(3) / math.pi  # of a logistic distribution with variance 1


class Lengths:
    def __init__(self) -> None:
        self._groups = self._turns = 0
        self._mean = 0.0
        self._between = self._within = (
            0.5  # variances between and within groups; this guess counts as 8 groups
        )
        self._earlier: OrderedDict[int, float] = OrderedDict()  # each prompt's level when it was last issued

    def learn(self, group: Group) -> None:
        """A group has finished."""
        logs = [math.log1p(turn.length) for turn in group.turns]
        level = sum(logs) / len(logs)
        self._groups += 1
        self._mean += (level - self._mean) / min(self._groups, MEMORY)
        rate = 1 / min(self._groups + 8, MEMORY)
        self._between += rate * ((level - self._mean) ** 2 - self._between)
        if len(logs) > 1:
            self._within += rate * (sum((log - level) ** 2 for log in logs) / (len(logs) - 1) - self._within)
        key = hash(group.prompt.key)
        self._earlier[key] = level
        self._earlier.move_to_end(key)
        if len(self._earlier) > REMEMBERED:
            self._earlier.popitem(last=False)

    def learn_turn(self, turn: Turn) -> None:
        """An agent's turn has finished. A batch's short turns end first, so the memory must span whole batches."""
        log, memory = math.log1p(turn.length), 8 * MEMORY
        self._turns += 1
        self._mean += (log - self._mean) / min(self._turns, memory)
        self._within += ((log - self._mean) ** 2 - self._within) / min(self._turns + 8, memory)
        self._between = 0.0

    def forecast(self, groups: Sequence[Group]) -> tuple[list[Turn], Floats]:
        """The groups' unfinished turns, and a row for each: the tokens that it has left, by `CHANCES`."""
        turns = [turn for group in groups for turn in group.turns]
        counts = np.array([len(group.turns) for group in groups])
        lengths = np.array([turn.length for turn in turns])
        going = np.array([turn.finish_reason is None for turn in turns])
        logs = np.log1p(lengths, dtype=np.float32)
        within = self._within + 0.01  # lengths may all be equal
        between = max(self._between - within * len(groups) / len(turns), 0.01)
        mean = self._mean if self._groups or self._turns else math.log1p(turns[0].budget / 8)

        # How well each level explains each group. An earlier issue counts as one more sibling.
        levels = mean + _LEVELS * math.sqrt(between)
        z = ((logs[:, None] - levels) / (_SCALE * math.sqrt(within))).clip(-80, 80)
        log_survival = -np.log1p(np.exp(z))  # a finished turn has the density instead: z + 2 * this
        fit = np.add.reduceat(log_survival + ~going[:, None] * (z + log_survival), counts.cumsum() - counts)
        earlier = np.array([self._earlier.get(hash(group.prompt.key), np.nan) for group in groups])
        fit = fit - _LEVELS**2 / 2 - np.fmax((earlier[:, None] - levels) ** 2, 0) / (2 * within)
        posterior = np.exp(fit - fit.max(axis=1, keepdims=True))
        posterior /= posterior.sum(axis=1, keepdims=True)
        level = (posterior * levels).sum(axis=1)
        level_variance = (posterior * (levels - level[:, None]) ** 2).sum(axis=1)

        # Quantiles of the length, given that it is above the present one.
        turns = [turn for turn in turns if turn.finish_reason is None]
        level = level.repeat(counts)[going, None]
        scale = (_SCALE * np.sqrt(within + level_variance)).repeat(counts)[going, None]
        hazard = np.logaddexp(0, (logs[going, None] - level) / scale)
        ends = np.exp(level + scale * (hazard + np.log(1 / _EXCEEDED - np.exp(-hazard))))
        budgets = np.array([turn.budget for turn in turns])
        return turns, np.maximum(np.minimum(ends, budgets[:, None]) - lengths[going, None], 1)
