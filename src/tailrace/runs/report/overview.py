"""The figures and charts of one run. What a run has not recorded is left out."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tailrace.runs.report import charts, rewards
from tailrace.runs.report.charts import Chart, Curve, Figure, Floats
from tailrace.runs.report.results import Results, mean
from tailrace.runs.report.text import counted, duration, number, share
from tailrace.runs.report.timeline import Timeline

MAX_SOURCE_ROWS = 20
MAX_OWN_METRICS = 32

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
_COLORS = {**rewards.COLORS, "length": "wrong", "failed": "wrong"}  # of parts, by their labels


class Part(NamedTuple):
    """Of a whole, such as the time."""

    label: str
    color: str
    value: str
    share: float


class Measure(NamedTuple):
    """A curve that a comparison draws for each run."""

    curve: Curve
    show: _Show = number
    from_zero: bool = True


class Overview:
    """The contents of a page's cards. `timeline` is that of the whole run."""

    def __init__(self, results: Results, timeline: Timeline | None) -> None:
        history, own, sources = results.history, own_metrics(results), rewards.sources(results)

        def metric(name: str, title: str, show: _Show) -> Chart | None:
            curves = {"": history.curve(name)}
            return charts.line_chart(title, curves, unit=results.unit, show=show, from_zero=name not in own)

        self.figures = figures(results)
        self.reward_charts = _drawn(rewards.charts_of(results, sources)) if results.has_rewards else []
        self.outcomes = _parts({name: int(flags.sum()) for name, flags in results.outcomes.items()})
        self.sources = sources[:MAX_SOURCE_ROWS]
        self.sample_charts = _drawn(_sample_charts(results))
        counts = np.bincount(results.samples.finish + 1, minlength=len(results.finishes) + 1)[1:].tolist()
        finishes = Counter(dict(zip(results.finishes, counts, strict=True)))
        self.finishes = _parts(dict(finishes.most_common(8)))
        # An evaluation that grew has delivered each prompt several times.
        self.prompts = [] if results.is_evaluation else _parts(history.counts)
        self.own_charts = _drawn(metric(name, name, number) for name in own[:MAX_OWN_METRICS])
        self.own_left_out = len(own[MAX_OWN_METRICS:])
        idle = timeline.idle_share if timeline else history.idle_share
        self.time, self.engine_figures = _time(results, idle, timeline), _engine_figures(results, idle)
        self.engine_charts = _drawn(metric(name, *style) for name, style in _ENGINE_METRICS.items())


def figures(results: Results) -> list[Figure]:
    """The page's first row, which is also a comparison's table."""
    history, samples = results.history, results.samples
    found = rewards.figures(results) if results.has_rewards else []
    if not math.isnan(tokens := mean(samples.tokens)):
        note = f"tokens; the longest has {number(np.nanmax(samples.tokens))}"
        found.append(Figure("Mean length", number(tokens), note))
    if results.finishes:
        found.append(Figure("Cut short", share(mean(results.cut)), "of samples hit the token budget"))
    if len(stalest := history.curve("staleness/max").finite().y) and not results.is_evaluation:
        staleness = mean(history.curve("staleness/mean").finite().y)
        found.append(Figure("Staleness", number(staleness), f"batches; at most {number(stalest.max())}"))
    if results.has_rewards:
        lost = {  # the journal's two counts date from the sampling, even if the run was scored again
            "timeout": history.total("score/timeouts"),
            "crash": history.total("score/crashes"),
            "missing reward": int(np.isnan(samples.reward).sum()),
        }
        causes = ", ".join(counted(count, cause) for cause, count in lost.items() if count)
        note = causes or "no timeout, crash or missing reward"
        found.append(Figure("Score failures", number(sum(lost.values())), note, is_bad=bool(causes)))
    if history.failed:
        found.append(Figure("Failed groups", number(history.failed), "gave no samples", is_bad=True))
    note = f"in {counted(len(results.groups.size), 'group')}"
    if results.has_agent:
        note += f", {counted(mean(samples.turns), 'turn')} each"
    return [*found, Figure("Episodes" if results.has_agent else "Samples", number(len(samples.row)), note)]


def measures(results: Results) -> dict[str, Measure]:
    """The main curves of a run, by their titles."""
    samples = results.samples
    cut = np.where(samples.finish >= 0, results.cut, np.nan)
    return {
        "Reward": Measure(results.reward_curve()),
        "Groups that teach nothing": Measure(rewards.teaching_nothing(results)["in all"], share),
        "Mean length": Measure(results.by_batch(samples.batch, samples.tokens)),
        "Cut short": Measure(results.by_batch(samples.batch, cut), share),
        "Mean turns": Measure(results.by_batch(samples.batch, samples.turns)),
    }


def own_metrics(results: Results) -> list[str]:
    ours = _OUR_METRICS + (_REWARD_METRICS if results.has_rewards or results.is_evaluation else ())
    return [name for name in results.history.names if name not in ours and not name.startswith(_OUR_FAMILIES)]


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
            curves = {name.split("/")[1]: history.curve(name) for name in names}
            yield charts.line_chart(title, curves, unit=unit)


def _lengths(cut: Floats, finished: Floats) -> Chart:
    tokens = np.sort(np.append(cut, finished))
    marks = np.quantile(tokens, [0.5, 0.9, 0.99, 1], method="inverted_cdf")
    note = "p50 {}, p90 {}, p99 {}, max {}".format(*map(number, marks))
    in_tail = (np.arange(len(tokens)) + 1 - 0.9 * len(tokens)).clip(0, 1)  # of 15 samples, the last 1.5
    tail = in_tail @ tokens / max(tokens.sum(), 1)
    note += f". The longest tenth holds {share(tail)} of all tokens." + " Red is cut short." * bool(len(cut))
    width = math.ceil((tokens[-1] + 1) / charts.MAX_BARS)
    bins, stacks = charts.Bins(-0.5, width, int(tokens[-1] // width) + 1), {"wrong": cut, "c0": finished}
    return charts.histogram("Lengths", stacks, bins, unit="tokens", noun="sample", note=note)


def _time(results: Results, idle: float | None, timeline: Timeline | None) -> list[Part]:
    """The run's time as an engine spent it, on average. A training step's is given for each step."""
    history = results.history
    if idle is None or not history.seconds:
        return []
    all_idle = min(timeline.all_idle_share, idle) if timeline else idle
    updating = min(max(history.total("weights/idle_seconds") / history.seconds, 0), all_idle)
    rest = "Training, scoring and the rest"
    if results.same_weights:
        rest = "Scoring and the rest" if results.has_rewards else "Idle"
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


def _parts(counts: dict[str, int]) -> list[Part]:
    total = sum(counts.values()) or 1
    return [Part(name, _COLORS.get(name, "c0"), number(n), n / total) for name, n in counts.items()]


def _drawn(some: Iterable[Chart | None]) -> list[Chart]:
    return [chart for chart in some if chart]
