"""Several runs on one page: their figures and curves together, and each against the first, prompt by prompt."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tailrace.runs.report import charts, groups, matching, overview
from tailrace.runs.report.charts import Chart, Figure
from tailrace.runs.report.groups import Group
from tailrace.runs.report.overview import Measure
from tailrace.runs.report.results import Results, mean, standard_error
from tailrace.runs.report.text import cut

MAX_CHANGES = 160  # prompts on the page, of which half got better
MAX_SAMPLES = 4  # of a prompt in each run
MAX_SETTINGS = 100
POINTS = 60  # of a curve
SAME = 1e-6  # a smaller change, relative to the reward, is rounding: one run may hold float32 and one float64


class Run(NamedTuple):
    name: str
    color: str
    results: Results
    figures: dict[str, Figure]


class Change(NamedTuple):
    before: float
    after: float
    groups: tuple[Group, Group]


class Pair:
    """A run against the first. `room` is its share of the page, which the largest `changes` each way fill."""

    def __init__(self, first: matching.Prompts, run: Run, room: float) -> None:
        self.run = run
        self.matches = matches = matching.Matches(first, matching.Prompts(run.results))
        before, after = matches.first_reward, matches.second_reward
        gains = np.where(np.isclose(before, after, rtol=SAME, atol=1e-12), 0.0, after - before)
        self.difference, self.error = mean(gains), standard_error(gains)
        better, worse = int((gains > 0).sum()), int((gains < 0).sum())
        self.counts = {"better": better, "worse": worse, "same": int((gains == 0).sum())}

        most = math.ceil(room * MAX_CHANGES / 2)
        best, worst = np.argsort(-gains, kind="stable")[:better], np.argsort(gains, kind="stable")[:worse]
        shown = np.append(best[:most], worst[:most])
        shown = shown[np.argsort(-abs(gains[shown]), kind="stable")]
        texts = zip(
            groups.read(first.results, matches.first_group[shown].tolist(), MAX_SAMPLES),
            groups.read(run.results, matches.second_group[shown].tolist(), MAX_SAMPLES),
            strict=True,
        )
        changes = list(map(Change, before[shown], after[shown], texts))
        sizes = (sum(group.characters for group in change.groups) for change in changes)
        self.changes = changes[: groups.how_many_fit(sizes, room)]


class Comparison:
    def __init__(self, all_results: Sequence[Results]) -> None:
        self.runs = runs = [
            Run(name, f"c{index % 8}", results, {one.label: one for one in overview.figures(results)})
            for index, (name, results) in enumerate(zip(_names(all_results), all_results, strict=True))
        ]
        fullest_first = sorted(runs, key=lambda run: -len(run.figures))
        self.figures = list(dict.fromkeys(label for run in fullest_first for label in run.figures))
        self.charts, self.settings = list(filter(None, _charts(runs))), _differing_settings(runs)
        self.pairs: list[Pair] = []
        if runs[0].results.has_rewards and (scored := [run for run in runs[1:] if run.results.has_rewards]):
            first = matching.Prompts(runs[0].results)
            self.pairs = [Pair(first, run, 1 / len(scored)) for run in scored]


def _names(all_results: Sequence[Results]) -> list[str]:
    """The folders' names, with as many of their parents as tell them apart. One given twice is numbered."""
    paths = [results.run.path.resolve().parts for results in all_results]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    names = ["/".join(parts[-depth:]) for parts in paths]
    return [name + f" ({index + 1})" * (names.count(name) > 1) for index, name in enumerate(names)]


def _charts(runs: Sequence[Run]) -> Iterator[Chart | None]:
    by_title: dict[str, dict[str, Measure]] = {}
    drawn = [run for run in runs if run.results.has_curves]
    for run in drawn:
        own = overview.own_metrics(run.results)[: overview.MAX_OWN_METRICS]
        measures = {name: Measure(run.results.history.curve(name), from_zero=False) for name in own}
        main = overview.measures(run.results)
        # The report's measures come first, and a user's metric with the same title does not replace one.
        for title, measure in (main | measures | main).items():
            by_title.setdefault(title, {})[run.name] = measure
    colors = {run.name: run.color for run in runs}
    unit = "step" if any(run.results.unit == "step" for run in drawn) else "batch"
    for title, by_run in by_title.items():
        _, show, from_zero = next(iter(by_run.values()))
        curves = {name: measure.curve for name, measure in by_run.items()}
        yield charts.line_chart(
            title, curves, unit=unit, show=show, colors=colors, from_zero=from_zero, points=POINTS
        )


def _differing_settings(runs: Sequence[Run]) -> dict[str, list[str | None]]:
    given = [run.results.run.settings for run in runs]
    names = dict.fromkeys(name for settings in given for name in settings)
    differing = [name for name in names if any(one.get(name) != given[0].get(name) for one in given)]
    return {
        name: [cut(one[name]) if name in one else None for one in given] for name in differing[:MAX_SETTINGS]
    }
