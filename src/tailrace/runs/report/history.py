"""What the journal says of a whole run."""

import itertools
import math
import re
from collections import Counter

import numpy as np

from tailrace.runs.journal import Entry
from tailrace.runs.report.charts import Curve

MAX_FAILURES = 50
MAX_ROWS = 40  # of the table of batches
STATES = ("delivered", "filtered", "failed", "rested", "discarded", "pending")
_OF_ONE_ENGINE = re.compile(r"idle_share/\d+")


class History:
    """Takes a run's entries in order, by `add`."""

    def __init__(self) -> None:
        self.ends: list[float] = []  # of each batch
        self.restarts: list[float] = []  # where a later sitting begins
        self.engines = 0  # as far as the metrics tell
        self.metrics: list[dict[str, float]] = []  # of each batch, without those of single engines
        self.filtered: list[float] = []  # the groups that `keep` refused during each batch
        self.failures: list[tuple[int, int, str]] = []  # the batch, group and reason of the first few
        self.failed = 0
        self._sitting = 0
        self._calls: list[dict[str, float]] = []  # the latest counts of each call of `generate` or `stream`

    def add(self, entry: Entry, *, groups: int) -> None:
        if entry.sitting != self._sitting:
            self._sitting = entry.sitting
            self.restarts.append(self.seconds)
        self.ends.append(entry.end)
        metrics = {name: value for name, value in entry.metrics.items() if not _OF_ONE_ENGINE.fullmatch(name)}
        self.engines = max(self.engines, len(entry.metrics) - len(metrics))
        self.metrics.append(metrics)
        self.failed += len(entry.failures)
        shown = itertools.islice(entry.failures.items(), MAX_FAILURES - len(self.failures))
        self.failures += [(entry.number, group, reason) for group, reason in shown]
        self._count(metrics, groups)

    @property
    def seconds(self) -> float:
        return self.ends[-1] if self.ends else 0.0

    @property
    def names(self) -> list[str]:
        """Of the metrics, in the order in which they first appear."""
        return list(dict.fromkeys(name for metrics in self.metrics for name in metrics))

    def curve(self, name: str) -> Curve:
        """A metric, at the batches that have it."""
        given = [(number, metrics[name]) for number, metrics in enumerate(self.metrics) if name in metrics]
        return Curve(*np.array(given, float).reshape(-1, 2).T)

    def total(self, name: str) -> float:
        """The sum of a metric's finite values."""
        return float(self.curve(name).finite().y.sum())

    @property
    def idle_share(self) -> float | None:
        """Counts the time between two calls of `generate`, which no metric covers, as idle."""
        idle, measured = self._over_time("idle_share")
        seconds = max(self.seconds, measured)
        return (idle + seconds - measured) / seconds if measured else None

    @property
    def mfu(self) -> float | None:
        used, measured = self._over_time("mfu")
        return used / measured if measured else None

    @property
    def counts(self) -> dict[str, int]:
        """Prompts by state, over all calls."""
        total: Counter[str] = Counter()
        for call in self._calls:
            total.update({state: int(count) for state, count in call.items()})
        if "pending" in total:  # what an earlier call left pending has been issued again since
            total["pending"] = int(self._calls[-1].get("pending", 0))
        return {state: total[state] for state in STATES if state in total}

    @property
    def table_rows(self) -> list[int]:
        """The batches that the table shows: the first and the last."""
        numbers = range(len(self.ends))
        return sorted({*numbers[: MAX_ROWS // 4], *numbers[-MAX_ROWS * 3 // 4 :]})

    def _over_time(self, name: str) -> tuple[float, float]:
        """A share's sum over the seconds in which it was measured, and those seconds."""
        pairs = [(one.get(name, math.nan), one.get("seconds", math.nan)) for one in self.metrics]
        pairs = [(value, seconds) for value, seconds in pairs if math.isfinite(value * seconds)]
        return sum(value * seconds for value, seconds in pairs), sum(seconds for _, seconds in pairs)

    def _count(self, metrics: dict[str, float], groups: int) -> None:
        """Keep each call's latest counts, which run from its start.

        Evaluations may be recorded between a stream's batches, so a batch continues the call whose count fits:
        with 12 delivered, of which 4 are its own groups, the call that stood at 8.
        """
        given = {state: metrics.get(f"prompts/{state}", math.nan) for state in STATES}
        counts = {state: count for state, count in given.items() if math.isfinite(count)}
        before: dict[str, float] = {}
        if counts and metrics.get("batch") and self._calls:
            delivered = counts.get("delivered", 0) - groups
            before = min(reversed(self._calls), key=lambda call: abs(call.get("delivered", 0) - delivered))
            self._calls.remove(before)
        if counts:
            self._calls.append(counts)
        self.filtered.append(max(counts.get("filtered", 0) - before.get("filtered", 0), 0))
