"""The page's figures, and shapes for its charts. Places are percentages, from the left and from the bottom."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailrace.runs.report import text

Floats = NDArray[np.float64]
Ints = NDArray[np.integer]

MAX_BARS = 48
MAX_POINTS = 120  # of a line
FEW_POINTS = 30  # of a line among others, whose noise would hide them; also the most that get a dot each
HUGE = 1e100  # larger values count as infinite, so that no sum or square overflows


class Curve(NamedTuple):
    x: Floats
    y: Floats

    def finite(self) -> "Curve":
        return Curve(self.x[abs(self.y) < HUGE], self.y[abs(self.y) < HUGE])


class Figure(NamedTuple):
    label: str
    value: str
    note: str = ""
    is_bad: bool = False


class Tick(NamedTuple):
    place: float
    label: str


class Line(NamedTuple):
    label: str
    color: str  # a class of style.css
    last: str
    path: str
    dots: str
    points: str  # "place|x|y;" for each point, which the script shows under the pointer


class Bins(NamedTuple):
    start: float
    width: float
    size: int


class Bar(NamedTuple):
    title: str
    heights: dict[str, float]  # by color, from the top


class Chart(NamedTuple):
    title: str
    unit: str  # of x
    x: list[Tick]
    y: list[Tick]
    lines: list[Line]
    bars: list[Bar]
    note: str
    not_finite: int = 0


def means(index: Ints, values: Floats | NDArray[np.bool_], size: int) -> Floats:
    """The mean of the finite values at each index below `size`, or NaN where there is none."""
    finite = abs(np.asarray(values, float)) < HUGE
    counts = np.bincount(index[finite], minlength=size)
    sums = np.bincount(index[finite], values[finite], size)
    return sums / np.where(counts, counts, np.nan)


def ticks(low: float, high: float, unit: str = "", *, least: float = 0) -> list[Tick]:
    """Up to nine round values along the bottom, at least `least` apart."""
    step = _round_step(max((high - low) / 8, least))
    values = [index * step for index in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]
    return [Tick(round(100 * (value - low) / (high - low), 2), f"{value:,.10g}{unit}") for value in values]


def line_chart(
    title: str,
    curves: Mapping[str, Curve],
    *,
    unit: str,
    show: Callable[[float], str] = text.number,
    colors: Mapping[str, str] | None = None,
    from_zero: bool = True,
    points: int = MAX_POINTS,
    note: str = "",
) -> Chart | None:
    """Curves over whole numbers, by their labels. None if no curve has a point.

    A NaN breaks its line, while a metric that is only logged now and then does not.
    """
    given = {label: curve for label, curve in curves.items() if len(curve.x)}
    if not given:
        return None
    left, right = min(one.x[0] for one in given.values()), max(one.x[-1] for one in given.values())
    thinned = {label: Curve(x, np.where(abs(y) < HUGE, y, np.nan)) for label, (x, y) in given.items()}
    if max(len(one.x) for one in given.values()) > points:
        span = right - left + 1
        per_point = math.ceil(span / points)
        # Spans of about equal size: a short one at either end would be noisier than the rest.
        thinned = {
            label: _thinned(one, (one.x - left) * (span // per_point) // span) for label, one in given.items()
        }
        note += f" Each point is the mean over about {text.counted(per_point, unit)}."
    heights = np.concatenate([*(one.finite().y for one in thinned.values()), [0.0] * from_zero])
    low, high, y = _y_axis(heights, show)
    left, right = (left, right) if left < right else (left - 1, right + 1)
    lines = []
    for index, label in enumerate(curves):
        if label in thinned:
            color = colors[label] if colors else f"c{index % 8}"
            xs, ys = thinned[label]
            places = Curve(100 * (xs - left) / (right - left), 100 * (high - ys) / (high - low))
            triples = zip(places.x.tolist(), xs.tolist(), ys.tolist(), strict=True)
            labels = "".join(f"{place:.1f}|{x:,.0f}|{show(value)};" for place, x, value in triples)
            lines.append(Line(label, color, show(ys[-1]), *_paths(places), labels))
    not_finite = sum(len(one.y) - len(one.finite().y) for one in given.values())
    return Chart(title, unit, ticks(left, right, least=1), y, lines, [], note, not_finite)


def histogram(
    title: str, values: Mapping[str, Floats], bins: Bins, *, unit: str, noun: str, note: str = ""
) -> Chart:
    """Counts of `values`, stacked by color. `noun` is what is counted."""
    start, width, size = bins
    edges = start + width * np.arange(size + 1)
    counts = {color: np.histogram(some, edges)[0] for color, some in values.items()}
    totals = np.sum(list(counts.values()), axis=0)
    _, high, y = _y_axis(np.append(totals, 0.0), text.number, least=1)
    bars = [
        Bar(
            f"{unit} around {text.number(start + (index + 0.5) * width)}: {text.counted(total, noun)}",
            {color: round(100 * some[index] / high, 1) for color, some in counts.items() if some[index]},
        )
        for index, total in enumerate(totals.tolist())
    ]
    return Chart(title, unit, ticks(start, start + size * width, least=width), y, [], bars, note)


def _round_step(rough: float) -> float:
    power = 10.0 ** math.floor(math.log10(rough))
    return next((factor * power for factor in (1, 2, 5) if factor * power >= rough), 10 * power)


def _y_axis(
    values: Floats, show: Callable[[float], str], least: float = 0
) -> tuple[float, float, list[Tick]]:
    """Round bounds around `values`, and the ticks between them: 0.13 to 0.78 gets 0, 0.2, ..., 0.8."""
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    # Ticks closer than a hundredth of their size would have the same label.
    step = _round_step(max((high - low) / 4, abs(high) / 100, least, 1 / HUGE) if low or high else 1)
    first = math.floor(low / step)
    steps = max(math.ceil(high / step - 1e-9) - first, 1)
    labels = [show((first + index) * step).replace(".0%", "%") for index in range(steps + 1)]
    y = [Tick(round(100 * index / steps, 2), label) for index, label in enumerate(labels)]
    return first * step, (first + steps) * step, y


def _thinned(curve: Curve, span_of: Floats) -> Curve:
    spans, index = np.unique(span_of, return_inverse=True)
    return Curve(means(index, curve.x, len(spans)), means(index, curve.y, len(spans)))


def _paths(places: Curve) -> tuple[str, str]:
    """A line's SVG path, and one of dots that marks its points, or only those after a break."""
    path, dots, is_broken = "", "", True
    for x, y in zip(places.x.tolist(), places.y.tolist(), strict=True):
        if not math.isnan(y):
            path += f"{'M' if is_broken else 'L'}{x:.1f} {y:.1f}"
            if len(places.x) <= FEW_POINTS or (is_broken and x > 0):
                dots += f"M{x:.1f} {y:.1f}h0"
        is_broken = math.isnan(y)
    return path, dots
