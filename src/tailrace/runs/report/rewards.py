"""The figures and charts of a run's rewards."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tailrace.runs.report import charts
from tailrace.runs.report.charts import FEW_POINTS, Chart, Curve, Figure, Floats, means
from tailrace.runs.report.results import Results, mean, standard_error
from tailrace.runs.report.samples import Flags
from tailrace.runs.report.text import counted, number, share

MAX_SOURCE_LINES = 8
LENGTH_POINTS = 12
COLORS = {
    "in all": "c0",
    "all wrong": "wrong",
    "all right": "right",
    "all equal": "partial",
    "filtered": "none",
}


class Source(NamedTuple):
    name: str
    groups: int
    reward: float
    equal: float
    tokens: float
    cut: float


def figures(results: Results) -> list[Figure]:
    groups, curve = results.groups, results.reward_curve()
    if results.same_weights or len(curve.y) == 1:
        error = standard_error(groups.reward)  # over groups, since siblings are not independent draws
        note = "" if math.isnan(error) else f"± {number(error)} standard error"
        found = [Figure("Reward", number(mean(results.samples.reward)), note)]
        if groups.scored.max() > 1:
            solved = mean(groups.highest[groups.scored > 0] >= results.right)
            note = f"of groups reach {number(results.right)}"
            found.append(Figure("Right at least once", share(solved), note))
    else:
        span = math.ceil(len(curve.y) / 10)  # a single step of a long run is mostly noise
        steps = counted(span, "step").removeprefix("1 ")
        note = f"last {steps}; {number(mean(curve.y[:span]))} at the start"
        found = [Figure("Reward", number(mean(curve.y[-span:])), note)]
    counts, judged = _counts(results)
    if judged.any():
        note = "of groups have equal rewards" + " or were filtered" * any(results.history.filtered)
        found.append(Figure("Teach nothing", share(counts["in all"].sum() / judged.sum()), note))
    return found


def charts_of(results: Results, by_size: list[Source]) -> Iterable[Chart | None]:
    if results.has_curves:
        yield from _reward_curves(results, by_size)
    if results.same_weights or not results.has_curves:
        yield _groups_by_reward(results)
    yield _length_against_reward(results)


def _groups_by_reward(results: Results) -> Chart:
    """With 4 samples a group there are five bars, centered on 0, 0.25, 0.5, 0.75 and 1."""
    rewards = results.groups.reward[results.groups.scored > 0]
    low, high = min(rewards.min(), results.wrong), max(rewards.max(), results.right)
    gaps = min(results.groups.scored.max(), charts.MAX_BARS)
    width = max(high - low, abs(low) / 100, 1 / charts.HUGE) / gaps
    bins = charts.Bins(low - width / 2, width, gaps + 1)
    return charts.histogram("Groups by mean reward", {"c0": rewards}, bins, unit="reward", noun="group")


def _reward_curves(results: Results, by_size: list[Source]) -> Iterable[Chart | None]:
    unit, filtered = results.unit, any(results.history.filtered)
    note = "Of the groups that were kept. " * filtered
    if results.same_weights:
        note += "The weights never changed, so this is no learning curve: batches differ by their prompts."
    title = "Reward by batch" if results.same_weights else "Reward over steps"
    yield charts.line_chart(title, {"": results.reward_curve()}, unit=unit, note=note)
    by_source = {
        one.name: results.reward_curve(results.source_of == results.sources.index(one.name))
        for one in by_size[:MAX_SOURCE_LINES]
    }
    note = f"The {len(by_source)} largest sources." * (len(by_size) > len(by_source))
    yield charts.line_chart("Reward by source", by_source, unit=unit, points=FEW_POINTS, note=note)
    title, curves = "Groups that teach nothing", teaching_nothing(results)
    note = "Where all rewards in a group are equal, every advantage is zero."
    yield charts.line_chart(title, curves, unit=unit, show=share, colors=COLORS, points=FEW_POINTS, note=note)


def _length_against_reward(results: Results) -> Chart | None:
    """Each point stands for about as many samples, so that a few long ones make no trend."""
    samples = results.samples
    known = ~np.isnan(samples.reward + samples.tokens)
    tokens, rewards, cut = samples.tokens[known], samples.reward[known], results.cut[known]
    if not len(tokens):
        return None
    shares = np.arange(1, LENGTH_POINTS + 1) / LENGTH_POINTS
    edges = np.unique(np.quantile(tokens, shares, method="inverted_cdf"))
    index = np.searchsorted(edges, tokens)
    curve = Curve(means(index, tokens, len(edges)), means(index, rewards, len(edges)))
    note = "The mean reward of samples of similar length."
    if cut.any() and not cut.all():
        short, whole = mean(rewards[cut]), mean(rewards[~cut])
        note += f" Those cut short have {number(short)}, and the rest {number(whole)}."
    return charts.line_chart("Length against reward", {"": curve}, unit="tokens", note=note)


def sources(results: Results) -> list[Source]:
    """From the largest down. Empty for a run with only one."""
    size, samples = len(results.sources) + 1, results.samples
    by_group, by_sample = results.source_of + 1, samples.source + 1  # 0 is for those without a source
    columns = (
        np.bincount(by_group, minlength=size),
        means(by_group, results.groups.reward, size),
        means(by_group, results.equal, size),
        means(by_sample, samples.tokens, size),
        means(by_sample, results.cut, size),
    )
    rows = zip(results.sources, *(column[1:].tolist() for column in columns), strict=True)
    return sorted(map(Source._make, rows), key=lambda one: -one.groups) if size > 2 else []


def teaching_nothing(results: Results) -> dict[str, Curve]:
    """The share of each batch's groups that teach nothing: "in all", and for each cause that occurs."""
    counts, judged = _counts(results)
    batches = np.flatnonzero(judged)
    return {
        name: Curve(batches.astype(float), count[batches] / judged[batches])
        for name, count in counts.items()
        if name == "in all" or count.any()
    }


def _counts(results: Results) -> tuple[dict[str, Floats], Floats]:
    """By batch: the groups that teach nothing, and all groups. Those that `keep` refused count in both."""
    filtered, equal = np.array(results.history.filtered, float), results.equal == 1

    def count(flags: Flags) -> Floats:
        return np.bincount(results.batch_of[flags], minlength=len(filtered)).astype(float)

    causes = {name: count(equal & results.outcomes[name]) for name in ("all wrong", "all right")}
    judged = count(~np.isnan(results.equal)) + filtered
    return {"in all": count(equal) + filtered, "filtered": filtered, **causes}, judged
