"""Each engine's load over time, averaged into a fixed number of columns and a bounded number of lanes."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from tailrace.runs.reader import RunReader
from tailrace.runs.report import charts, text
from tailrace.runs.report.charts import Floats
from tailrace.runs.report.history import History

COLUMNS = 600
MAX_LANES = 32
MAX_BOUNDARIES = 48
IDLEST = 5


class Lane(NamedTuple):
    name: str
    load: str  # SVG paths, `COLUMNS` wide and 100 high
    idle: str
    idle_share: float


class Loads(NamedTuple):
    """Means over time, with a row for each engine and a column for each of `COLUMNS` equal spans."""

    running: Floats
    idle: Floats
    all_idle: Floats  # a single row
    peak: int


class Timeline:
    """`loads`, which run from `start` to the run's end, on an axis from `start` to `end`."""

    whole = f"M0 0h{COLUMNS}V100H0z"  # the path of a full lane

    def __init__(self, loads: Loads, history: History, start: float, end: float, peak: int) -> None:
        self.engines, self.per_lane = len(loads.idle), math.ceil(len(loads.idle) / MAX_LANES)
        self.peak = max(peak, loads.peak, 1)  # running samples at a lane's full height
        self.lanes = [self._lane(loads, first) for first in range(0, self.engines, self.per_lane)]
        shares = loads.idle.mean(axis=1)
        self.idlest = sorted(enumerate(shares.tolist()), key=lambda pair: -pair[1])[:IDLEST]
        self.idle_share = float(shares.mean())
        self.all_idle_share = float(loads.all_idle.mean())  # of the time, in which no engine ran

        def place(time: float) -> float:
            return round(100 * (time - start) / (end - start), 2)

        ends = [(number, place(time)) for number, time in enumerate(history.ends) if start < time <= end]
        self.every = max(math.ceil(len(ends) / MAX_BOUNDARIES), 1)  # batches from one boundary to the next
        self.boundaries, labelled = [], -math.inf
        for number, at in ends[self.every - 1 :: self.every]:
            has_room = at - labelled >= 1.5 + len(str(number))
            labelled = at if has_room else labelled
            self.boundaries.append(charts.Tick(at, str(number) if has_room else ""))
        self.restarts = sorted({round(place(time), 1) for time in history.restarts if start < time < end})
        size, unit = text.time_unit(end - start)
        self.ticks = charts.ticks(start / size, end / size, f" {unit}")
        # The width of the axis, of which the lanes fill `COLUMNS`.
        self.columns = round(COLUMNS * (end - start) / (history.seconds - start))

    def _lane(self, loads: Loads, first: int) -> Lane:
        last = min(first + self.per_lane, self.engines) - 1
        running, idle = (values[first : last + 1].mean(axis=0) for values in (loads.running, loads.idle))
        name = f"{first}\N{EN DASH}{last}" if last > first else str(first)
        # Rounded up, so that the last few samples of a batch stay in sight.
        heights = np.ceil((100 * running / self.peak).round(3))
        return Lane(name, _area(100 - heights, 100), _area((100 * idle).round(), 0), float(idle.mean()))


def draw(run: RunReader, history: History, start: float, end: float, *, peak: int = 0) -> Timeline | None:
    """None where no loads were recorded. With `peak` and an `end` past its own, runs can share their axes."""
    loads = measure(run, history, start, history.seconds) if history.seconds > start else None
    return Timeline(loads, history, start, end, peak) if loads else None


def measure(run: RunReader, history: History, start: float, end: float) -> Loads | None:
    """Sums the changes in each column, from which a cumulative sum gives the means.

    A change is shared between two columns: 4 more samples, a quarter into column 7, add 3 to it and 1 to the next.
    """
    current = np.zeros(history.engines)  # the running samples
    # For each engine: the changes of its running samples, and of being busy. Then those of any engine being busy.
    by_engine, any_busy = np.zeros((2, history.engines, COLUMNS + 2)), np.zeros((1, COLUMNS + 2))
    peaks, sitting, last_end = [], 0, 0.0
    for entry in itertools.islice(run.entries(), len(history.ends)):
        # Between two sittings, every engine stopped.
        stops = [(last_end, engine, 0) for engine in np.flatnonzero(current) if entry.sitting != sitting]
        sitting, last_end = entry.sitting, entry.end
        loads = np.fromiter(itertools.chain(*stops, *entry.loads), float).reshape(-1, 3)
        if not len(loads):
            continue
        order = np.argsort(loads[:, 1], kind="stable")
        times, engines, running = loads[order].T
        engines = engines.astype(int)
        if (more := engines[-1] + 1 - len(current)) > 0:
            current, by_engine = np.pad(current, (0, more)), np.pad(by_engine, ((0, 0), (0, more), (0, 0)))
        is_first = np.diff(engines, prepend=-1) > 0
        before = np.where(is_first, current[engines], np.roll(running, 1))
        became_busy = np.sign(running) - np.sign(before)
        busy = np.count_nonzero(current) + became_busy[np.argsort(order)].cumsum()[order]  # after each change
        is_last = np.roll(is_first, -1)
        current[engines[is_last]] = running[is_last]
        part, column = np.modf((times.clip(start, end) - start) / (end - start) * COLUMNS)
        for total, rows, change in (
            (by_engine[0], engines, running - before),
            (by_engine[1], engines, became_busy),
            (any_busy, 0, np.sign(busy) - np.sign(busy - became_busy)),
        ):
            np.add.at(total, (rows, column.astype(int)), change * (1 - part))
            np.add.at(total, (rows, column.astype(int) + 1), change * part)
        peaks.append(int(running.max()))
    if not peaks:
        return None
    running, busy, some_busy = (changes.cumsum(axis=1)[:, :COLUMNS] for changes in (*by_engine, any_busy))
    return Loads(running.clip(0), (1 - busy).clip(0, 1), (1 - some_busy).clip(0, 1), max(peaks))


def _area(levels: Floats, base: int) -> str:
    """The path between a step line and the height `base`."""
    runs = itertools.groupby(levels.astype(int).tolist())
    return f"M0 {base}" + "".join(f"V{level}h{len(list(run))}" for level, run in runs) + f"V{base}z"
