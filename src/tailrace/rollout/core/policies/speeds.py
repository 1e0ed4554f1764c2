"""Which engines are slow, judged without a clock: all that stay busy between two readings had the same time."""

import numpy as np

from tailrace.rollout.core.lengths import Floats
from tailrace.rollout.core.records import EngineState
from tailrace.rollout.engine import Costs

FADE = 1 - 1 / 64  # at each reading, so an engine that was left idle for being slow gets another chance
NOISE = 1.5  # a smaller ratio of speeds counts as none


class Speeds:
    def __init__(self, engines: list[EngineState], costs: Costs) -> None:
        self._engines, self._costs = engines, costs
        self._before = np.zeros((3, len(engines)))
        self._done, self._owed = np.zeros((2, len(engines)))  # in seconds, by `costs`
        self._lump = 0.0

    def read(self) -> None:
        now = np.array(
            [(len(engine.running), engine.tokens, engine.generated) for engine in self._engines], float
        ).T
        before, self._before, costs = self._before, now, self._costs
        busy = (before[0] > 0) & (now[0] > 0)
        if busy.sum() > 1:
            running, tokens, _ = (before + now)[:, busy] / 2
            done = (now - before)[2, busy] * (costs.sequence + (costs.step + costs.token * tokens) / running)
            self._done *= FADE
            self._owed *= FADE
            self._done[busy] += done
            self._owed[busy] += done.mean()
            self._lump = max(self._lump * FADE, done.max())

    def slowness(self) -> Floats:
        """How many times longer each engine takes than the quick ones."""
        slack = 2 * self._lump + 1e-12  # tokens arrive in lumps, which must not pass for speed
        ratios = (self._owed + slack) / (self._done + slack)
        ratios /= np.sort(ratios)[len(ratios) // 4]
        return np.where(ratios > NOISE, ratios, 1.0)
