"""Which engines are slow, judged without a clock: all that stay busy between two readings had the same time."""

import numpy as np

from tailrace.rollout.core.lengths import Floats
from tailrace.rollout.core.records import EngineState
from tailrace.rollout.engine import Costs

FADE = (
    1 - 1 / 64
)  # what a reading keeps of the past, so that an engine left idle for being slow is tried again
NOISE = 1.5  # an engine that is slower by less than this factor counts as quick


class Speeds:
    def __init__(self, engines: list[EngineState], costs: Costs) -> None:
        self._engines, self._costs = engines, costs
        self._before = np.zeros((3, len(engines)))
        # Each engine's work, and the busy engines' mean work over the same readings, in seconds by `costs`.
        self._done, self._mean = np.zeros((2, len(engines)))
        self._burst = 0.0  # the most work that one reading has lately shown

    def read(self) -> None:
        now = np.array([(len(one.running), one.tokens, one.generated) for one in self._engines], float).T
        before, self._before, costs = self._before, now, self._costs
        busy = (before[0] > 0) & (now[0] > 0)
        if busy.sum() > 1:
            running, tokens, _ = (before + now)[:, busy] / 2
            done = (now - before)[2, busy] * (costs.sequence + (costs.step + costs.token * tokens) / running)
            self._done *= FADE
            self._mean *= FADE
            self._done[busy] += done
            self._mean[busy] += done.mean()
            self._burst = max(self._burst * FADE, done.max())

    def slowness(self) -> Floats:
        """How many times longer each engine takes than the quick ones."""
        slack = 2 * self._burst + 1e-12  # tokens arrive in bursts, and one burst says nothing of speed
        ratios = (self._mean + slack) / (self._done + slack)
        ratios /= np.sort(ratios)[len(ratios) // 4]
        return np.where(ratios > NOISE, ratios, 1.0)
