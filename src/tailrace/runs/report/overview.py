"""The figures and charts of one run. What a run has not recorded is left out."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tailrace.runs.report import charts
from tailrace.runs.report.charts import FEW_POINTS, Chart, Curve, Floats, means
from tailrace.runs.report.results import Results, estimate, mean
from tailrace.runs.report.text import counted, duration, number, share
from tailrace.runs.report.timeline import Timeline

MAX_SOURCE_LINES = 8
MAX_SOURCE_ROWS = 20
MAX_OWN_METRICS = 32
MAX_BARS = 48
LENGTH_POINTS = 12

_Show = Callable[[float], str]
_ENGINE_METRICS: dict[str, tuple[str, _Show]] = {
    "tokens_per_second": ("Tokens per second", number),
    "idle_share": ("Idle share", share),
    "seconds": ("Seconds", number),
    "mfu": ("MFU", share),
    "tokens_per_step": ("Tokens a forward pass", number),
    "cached_share": ("Cached share", share),
    "prefill_tokens": ("Prefill tokens", number),
    "driver_busy": ("Driver busy", share),
    "moves": ("Moves", number),
}
# The rollout's other metrics, which the page shows in another form. All the rest are the user's own.
_OUR_METRICS = ("batch", "samples", "tokens", "generated_tokens", "cached_tokens", "time", *_ENGINE_METRICS)
_OUR_METRICS += ("score/seconds", "score/timeouts", "score/crashes", "weights/idle_seconds")
_OUR_FAMILIES = ("length/", "finish/", "staleness/", "prompts/", "source/", "turns/", "tool_seconds/")
_REWARD_METRICS = ("reward/mean", "reward/std", "reward/equal_groups")


class Figure(NamedTuple):
    label: str
    value: str
    note: str = ""
    is_bad: bool = False


class Part(NamedTuple):
    """Of a whole, such as the time."""

    label: str
    color: str
    value: str
    share: float


class Source(NamedTuple):
    name: str
    groups: int
    reward: float
    equal: float
    tokens: float
    cut: float


class Measure(NamedTuple):
    """A curve that a comparison draws for each run."""

    curve: Curve
    show: _Show = number
    from_zero: bool = True


class Overview(NamedTuple):
    figures: list[Figure]
    reward_charts: list[Chart]
    outcomes: list[Part]
    sources: list[Source]
    sample_charts: list[Chart]
    finishes: list[Part]
    prompts: list[Part]
    time: list[Part]
    own_charts: list[Chart]
    own_left_out: int
    engine_figures: list[Figure]
    engine_charts: list[Chart]


def of(results: Results, timeline: Timeline | None) -> Overview:
    history, own = results.history, own_metrics(results)
    idle = timeline.idle_share if timeline else history.idle_share
    outcomes = {name: int(flags.sum()) for name, flags in results.outcomes.items()}
    finishes = np.bincount(results.samples.finish + 1, minlength=len(results.finishes) + 1)[1:].tolist()
    commonest = sorted(zip(results.finishes, finishes, strict=True), key=lambda pair: -pair[1])[:8]
    sources = _sources(results)

    def metric(name: str, title: str, show: _Show) -> Chart | None:
        curves = {"": history.curve(name)}
        return charts.line_chart(title, curves, unit=results.unit, show=show, from_zero=name not in own)

    return Overview(
        figures=figures(results),
        reward_charts=_drawn(_reward_charts(results, sources)) if results.has_rewards else [],
        outcomes=_parts(outcomes),
        sources=sources[:MAX_SOURCE_ROWS],
        sample_charts=_drawn(_sample_charts(results)),
        finishes=_parts(dict(commonest)),
        # An evaluation that grew has delivered each prompt several times.
        prompts=[] if results.is_evaluation else _parts(history.counts),
        time=_time(results, idle, timeline),
        own_charts=_drawn(metric(name, name, number) for name in own[:MAX_OWN_METRICS]),
        own_left_out=len(own[MAX_OWN_METRICS:]),
        engine_figures=_engine_figures(results, idle),
        engine_charts=_drawn(metric(name, *style) for name, style in _ENGINE_METRICS.items()),
    )


def figures(results: Results) -> list[Figure]:
    """The page's first row, which is also a comparison's table."""
    history, samples = results.history, results.samples
    found = _reward_figures(results) if results.has_rewards else []
    if not math.isnan(tokens := mean(samples.tokens)):
        found.append(
            Figure(
                "Mean length", number(tokens), f"tokens; the longest has {number(np.nanmax(samples.tokens))}"
            )
        )
    if results.finishes:
        found.append(Figure("Cut short", share(mean(results.cut)), "of samples hit the token budget"))
    if len(stalest := history.curve("staleness/max").finite().y) and not results.is_evaluation:
        staleness = mean(history.curve("staleness/mean").finite().y)
        found.append(Figure("Staleness", number(staleness), f"batches; at most {number(stalest.max())}"))
    if results.has_rewards:
        lost = {  # the journal's counts are from the time of sampling, also after another score
            "timeout": history.total("score/timeouts"),
            "crash": history.total("score/crashes"),
            "missing reward": int(np.isnan(samples.reward).sum()),
        }
        causes = ", ".join(counted(count, cause) for cause, count in lost.items() if count)
        note = causes or "no timeout, crash or missing reward"
        found.append(Figure("Score failures", number(sum(lost.values())), note, is_bad=bool(causes)))
    if history.failed:
        found.append(
            Figure("Failed groups", number(history.failed), "are not among the samples", is_bad=True)
        )
    note = f"in {counted(len(results.groups.size), 'group')}"
    if results.has_agent:
        note += f", {counted(mean(samples.turns), 'turn')} each"
    return [*found, Figure("Episodes" if results.has_agent else "Samples", number(len(samples.row)), note)]


def measures(results: Results) -> dict[str, Measure]:
    """The main curves of a run, by their titles."""
    samples = results.samples
    useless, groups = results.teaching_nothing()
    shares = Curve(np.arange(len(groups), dtype=float), useless / np.where(groups, groups, np.nan))
    cut = np.where(samples.finish >= 0, results.cut, np.nan)
    return {
        "Reward": Measure(results.reward_curve()),
        "Groups that teach nothing": Measure(shares.finite(), share),
        "Mean length": Measure(results.by_batch(samples.batch, samples.tokens)),
        "Cut short": Measure(results.by_batch(samples.batch, cut), share),
        "Mean turns": Measure(results.by_batch(samples.batch, samples.turns)),
    }


def own_metrics(results: Results) -> list[str]:
    ours = _OUR_METRICS + (_REWARD_METRICS if results.has_rewards or results.is_evaluation else ())
    return [name for name in results.history.names if name not in ours and not name.startswith(_OUR_FAMILIES)]


def _reward_figures(results: Results) -> list[Figure]:
    groups, curve = results.groups, results.reward_curve()
    if results.same_weights or len(curve.y) == 1:
        error = estimate(groups.reward).error  # over groups, since siblings are not independent draws
        note = "" if math.isnan(error) else f"± {number(error)} standard error"
        found = [Figure("Reward", number(mean(results.samples.reward)), note)]
        if groups.scored.max() > 1:
            solved = mean(groups.highest[groups.scored > 0] >= results.right)
            found.append(
                Figure("Right at least once", share(solved), f"of groups reach {number(results.right)}")
            )
    else:
        span = math.ceil(len(curve.y) / 10)  # a single step of a long run is mostly noise
        steps = counted(span, "step").removeprefix("1 ")
        note = f"last {steps}; {number(mean(curve.y[:span]))} at the start"
        found = [Figure("Reward", number(mean(curve.y[-span:])), note)]
    useless, judged = (float(counts.sum()) for counts in results.teaching_nothing())
    if judged:
        note = "of groups have equal rewards" + " or were filtered" * any(results.history.filtered)
        found.append(Figure("Teach nothing", share(useless / judged), note))
    return found


def _reward_charts(results: Results, sources: list[Source]) -> Iterable[Chart | None]:
    if results.has_curves:
        yield from _reward_curves(results, sources)
    if results.same_weights or not results.has_curves:
        yield _groups_by_reward(results)
    yield _length_against_reward(results)


def _groups_by_reward(results: Results) -> Chart:
    """With 4 samples a group there are five bars, centered on 0, 0.25, 0.5, 0.75 and 1."""
    rewards = results.groups.reward[results.groups.scored > 0]
    low, high = min(rewards.min(), results.wrong), max(rewards.max(), results.right)
    gaps = min(results.groups.scored.max(), MAX_BARS)
    width = max(high - low, abs(low) / 100, 1 / charts.HUGE) / gaps
    bins = charts.Bins(low - width / 2, width, gaps + 1)
    return charts.histogram("Groups by mean reward", {"c0": rewards}, bins, unit="reward", noun="group")


def _reward_curves(results: Results, sources: list[Source]) -> Iterable[Chart | None]:
    unit, main, filtered = results.unit, measures(results), any(results.history.filtered)
    note = "Of the groups that were kept. " * filtered
    if results.same_weights:
        note += "The weights never changed, so this is no learning curve: batches differ by their prompts."
    title = "Reward by batch" if results.same_weights else "Reward over steps"
    yield charts.line_chart(title, {"": main["Reward"].curve}, unit=unit, note=note)
    by_source = {
        one.name: results.reward_curve(results.source_of == results.sources.index(one.name))
        for one in sources[:MAX_SOURCE_LINES]
    }
    note = f"The {len(by_source)} largest sources." * (len(sources) > len(by_source))
    yield charts.line_chart("Reward by source", by_source, unit=unit, points=FEW_POINTS, note=note)

    title, (_, judged) = "Groups that teach nothing", results.teaching_nothing()
    curves, colors = {"in all": main[title].curve}, {"in all": "c0", "filtered": "none"}
    counts = {"filtered": np.array(results.history.filtered)}
    for name in ("all wrong", "all right"):
        counts[name] = np.bincount(
            results.batch_of, results.outcomes[name] & (results.equal == 1), len(judged)
        )
        colors[name] = _COLORS[name]
    for name, count in counts.items():
        if count.any():
            curves[name] = Curve(curves["in all"].x, count[judged > 0] / judged[judged > 0])
    note = "Where all rewards in a group are equal, every advantage is zero."
    yield charts.line_chart(title, curves, unit=unit, show=share, colors=colors, points=FEW_POINTS, note=note)


def _length_against_reward(results: Results) -> Chart | None:
    """Each point stands for about as many samples, so that a few long ones make no trend."""
    samples = results.samples
    known = ~np.isnan(samples.reward + samples.tokens)
    tokens, rewards, cut = samples.tokens[known], samples.reward[known], results.cut[known]
    if not len(tokens):
        return None
    edges = np.unique(
        np.quantile(tokens, np.arange(1, LENGTH_POINTS + 1) / LENGTH_POINTS, method="inverted_cdf")
    )
    index = np.searchsorted(edges, tokens)
    curve = Curve(means(index, tokens, len(edges)), means(index, rewards, len(edges)))
    note = "The mean reward of samples of similar length."
    if cut.any() and not cut.all():
        note += (
            f" Those cut short have {number(mean(rewards[cut]))}, and the rest {number(mean(rewards[~cut]))}."
        )
    return charts.line_chart("Length against reward", {"": curve}, unit="tokens", note=note)


def _sample_charts(results: Results) -> Iterable[Chart | None]:
    history, unit, tokens = results.history, results.unit, results.samples.tokens
    if (known := ~np.isnan(tokens)).any():
        yield _lengths(tokens[known & results.cut], tokens[known & ~results.cut])
    if not results.has_curves:
        return
    main = measures(results)
    for title in ("Mean length", "Cut short", "Mean turns"):
        yield charts.line_chart(title, {"": main[title].curve}, unit=unit, show=main[title].show)
    for title, names in {
        "Tool seconds": ("tool_seconds/mean", "tool_seconds/max"),
        "Staleness": ("staleness/mean", "staleness/max"),
        "Score failures": ("score/timeouts", "score/crashes"),
    }.items():
        if any(map(history.total, names)):  # a line at zero would say no more than the figure does
            yield charts.line_chart(
                title, {name.split("/")[1]: history.curve(name) for name in names}, unit=unit
            )


def _lengths(cut: Floats, finished: Floats) -> Chart:
    tokens = np.sort(np.append(cut, finished))
    marks = np.quantile(tokens, [0.5, 0.9, 0.99, 1], method="inverted_cdf")
    note = ", ".join(
        f"{name} {number(mark)}" for name, mark in zip(("p50", "p90", "p99", "max"), marks, strict=True)
    )
    tail = tokens[-math.ceil(len(tokens) / 10) :].sum() / max(tokens.sum(), 1)
    note += f". The longest tenth holds {share(tail)} of all tokens." + " Red is cut short." * bool(len(cut))
    width = math.ceil((tokens[-1] + 1) / MAX_BARS)
    bins, stacks = charts.Bins(-0.5, width, int(tokens[-1] // width) + 1), {"wrong": cut, "c0": finished}
    return charts.histogram("Lengths", stacks, bins, unit="tokens", noun="sample", note=note)


def _sources(results: Results) -> list[Source]:
    """From the largest down. None for a run with only one."""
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


def _time(results: Results, idle: float | None, timeline: Timeline | None) -> list[Part]:
    """The run's time as an engine spent it, on average. A training step's is given for each step."""
    history = results.history
    if idle is None or not history.seconds:
        return []
    all_idle = min(timeline.all_idle_share, idle) if timeline else idle
    updating = min(max(history.total("weights/idle_seconds") / history.seconds, 0), all_idle)
    rest = "Scoring and the rest" if results.same_weights else "Training, scoring and the rest"
    parts = [
        ("Generating", "c0", 1 - idle),
        ("Waiting for other engines", "c1", idle - all_idle),
        ("Updating the weights", "c3", updating),
        (rest if timeline else "Idle", "none", all_idle - updating),
    ]
    seconds = history.seconds / (1 if results.is_evaluation else results.batches)
    return [Part(name, color, duration(part * seconds), part) for name, color, part in parts if part > 1e-6]


def _engine_figures(results: Results, idle: float | None) -> list[Figure]:
    history, samples = results.history, results.samples
    tokens, simulated = float(np.nansum(samples.tokens)), "simulated" * results.simulated
    has_tokens = not np.isnan(samples.tokens).all()
    found = []
    if has_tokens and history.seconds:
        rate = number(tokens / history.seconds)
        found.append(Figure("Tokens per second", rate, simulated or "in delivered responses"))
    if idle is not None:
        found.append(Figure("Idle", share(idle), "of the engines' time"))
    if history.seconds:
        note = simulated or "without the breaks" * bool(history.restarts)
        found.append(Figure("Time", duration(history.seconds), note))
    if has_tokens:
        found.append(Figure("Tokens", number(tokens), "that the model wrote"))
    if history.mfu is None:
        return [*found, Figure("MFU", "unknown", "needs the model's size and the device's peak")]
    return [*found, Figure("MFU", share(history.mfu), "of the devices' peak")]


_COLORS = {"all wrong": "wrong", "all right": "right", "all equal": "partial"}
_COLORS |= {"length": "wrong", "failed": "wrong", "filtered": "none"}


def _parts(counts: dict[str, int]) -> list[Part]:
    total = sum(counts.values()) or 1
    return [
        Part(name, _COLORS.get(name, "c0"), number(count), count / total) for name, count in counts.items()
    ]


def _drawn(some: Iterable[Chart | None]) -> list[Chart]:
    return [chart for chart in some if chart]
