"""Each engine's load over time, averaged into a fixed number of columns and a bounded number of lanes."""

import itertools
import math
from collections.abc import Iterator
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


class Timeline(NamedTuple):
    lanes: list[Lane]
    engines: int
    per_lane: int
    peak: int  # running samples at a lane's full height
    idle_share: float
    all_idle_share: float  # of the time, in which no engine ran
    idlest: list[tuple[int, float]]  # engine, idle share
    every: int  # batches from one boundary to the next
    boundaries: list[charts.Tick]
    restarts: list[float]
    ticks: list[charts.Tick]
    columns: int  # the width of the axis, of which the lanes fill `COLUMNS`
    whole: str = f"M0 0h{COLUMNS}V100H0z"


class Loads(NamedTuple):
    """Means over time, with a row for each engine and a column for each of `COLUMNS` equal spans."""

    running: Floats
    idle: Floats
    all_idle: Floats  # a single row
    peak: int


def draw(run: RunReader, history: History, start: float, end: float, *, peak: int = 0) -> Timeline | None:
    """None where no loads were recorded. With `peak` and an `end` past its own, runs can share their axes."""
    loads = measure(run, history, start, history.seconds) if history.seconds > start else None
    if loads is None:
        return None
    engines, peak = len(loads.idle), max(peak, loads.peak, 1)
    per_lane = math.ceil(engines / MAX_LANES)
    lanes = []
    for first in range(0, engines, per_lane):
        last = min(first + per_lane, engines) - 1
        running, idle = (values[first : last + 1].mean(axis=0) for values in (loads.running, loads.idle))
        name = f"{first}\N{EN DASH}{last}" if last > first else str(first)
        # Rounded up, so that the last few samples of a batch stay in sight.
        heights = np.ceil((100 * running / peak).round(3))
        lanes.append(
            Lane(name, _area(100 - heights, 100), _area((100 * idle).round(), 0), float(idle.mean()))
        )
    shares = loads.idle.mean(axis=1)
    idlest = [(int(engine), float(shares[engine])) for engine in np.argsort(-shares, kind="stable")[:IDLEST]]

    def place(time: float) -> float:
        return round(100 * (time - start) / (end - start), 2)

    ends = [(number, time) for number, time in enumerate(history.ends) if start < time <= end]
    every = max(math.ceil(len(ends) / MAX_BOUNDARIES), 1)
    boundaries, labelled = [], -math.inf
    for number, time in ends[every - 1 :: every]:
        has_room = place(time) - labelled >= 1.5 + len(str(number))
        labelled = place(time) if has_room else labelled
        boundaries.append(charts.Tick(place(time), str(number) if has_room else ""))
    restarts = sorted({round(place(time), 1) for time in history.restarts if start < time < end})
    size, unit = text.time_unit(end - start)
    return Timeline(
        lanes=lanes,
        engines=engines,
        per_lane=per_lane,
        peak=peak,
        idle_share=float(shares.mean()),
        all_idle_share=float(loads.all_idle.mean()),
        idlest=idlest,
        every=every,
        boundaries=boundaries,
        restarts=restarts,
        ticks=charts.ticks(start / size, end / size, f" {unit}"),
        columns=round(COLUMNS * (end - start) / (history.seconds - start)),
    )


def measure(run: RunReader, history: History, start: float, end: float) -> Loads | None:
    """Sums the changes in each column, from which a cumulative sum gives the means.

    A change is shared between two columns: 4 more samples, a quarter into column 7, add 3 to it and 1 to the next.
    """
    current = np.zeros(history.engines)  # the running samples
    # For each engine: the changes of its running samples, and of being busy. Then those of any engine being busy.
    by_engine, any_busy = np.zeros((2, history.engines, COLUMNS + 2)), np.zeros((1, COLUMNS + 2))
    peak, recorded = 0, False
    for loads in _arrays(run, len(history.ends)):
        if isinstance(loads, float):
            loads = np.array([(loads, engine, 0) for engine in np.flatnonzero(current)])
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
        peak, recorded = max(peak, int(running.max())), True
    running, busy, some_busy = (changes.cumsum(axis=1)[:, :COLUMNS] for changes in (*by_engine, any_busy))
    return (
        Loads(running.clip(0), (1 - busy).clip(0, 1), (1 - some_busy).clip(0, 1), peak) if recorded else None
    )


def _arrays(run: RunReader, batches: int) -> Iterator[Floats | float]:
    """Each batch's loads, and between two sittings the time at which every engine stopped."""
    sitting, end = 0, 0.0
    for entry in itertools.islice(run.entries(), batches):
        if entry.sitting != sitting:
            yield end
        sitting, end = entry.sitting, entry.end
        yield np.fromiter(itertools.chain.from_iterable(entry.loads), float).reshape(-1, 3)


def _area(levels: Floats, base: int) -> str:
    """The path between a step line and the height `base`."""
    runs = itertools.groupby(levels.astype(int).tolist())
    return f"M0 {base}" + "".join(f"V{level}h{len(list(run))}" for level, run in runs) + f"V{base}z"
