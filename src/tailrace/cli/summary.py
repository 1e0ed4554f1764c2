"""The closing summary of `tailrace rollout`, of the whole folder. `summarize` gives what `--json` prints."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.filesize import decimal

from tailrace._dynamic import Json
from tailrace.balance import plan
from tailrace.cli import terminal
from tailrace.runs import RunReader
from tailrace.runs.reader import cells_of
from tailrace.runs.work import total_work

PLANNED = 16_384  # the table of ranks places this many of the first rows, as if they were a trainer's batch
PASSING = 1.0  # the least reward of a sample that is right
Summary = dict[str, Json]


class _Rows(NamedTuple):
    """A value for each row of the folder. An episode's rows are neighbours."""

    group: NDArray[np.int64]
    sample: NDArray[np.int64]
    engine: NDArray[np.int64]
    finish_reason: NDArray[np.object_]
    prompt_tokens: NDArray[np.int32]
    response_tokens: NDArray[np.int32]
    written: NDArray[np.int32]  # the response's tokens that are the model's, and not a tool's
    turns: NDArray[np.int64]
    reward: NDArray[np.float64]  # the score's, or else the agent's; NaN for none


def summarize(
    run: RunReader, prompt_columns: Collection[str], *, ranks: int, micro_batch_tokens: int
) -> Summary:
    rows = _read(run, prompt_columns)
    # Each sample's last row is one after which the group or the sample's number changes.
    last = np.flatnonzero(np.diff(rows.group, append=-1) | np.diff(rows.sample, append=-1))
    first = np.append(0, last[:-1] + 1)
    lengths, reasons = np.add.reduceat(rows.written, first), Counter(rows.finish_reason[last])
    percentiles = np.percentile(lengths, [50, 90, 99, 100], method="inverted_cdf").tolist()
    summary = {
        "samples": len(last),
        **_engines(run, rows),
        "lengths": dict(zip(("p50", "p90", "p99", "max"), percentiles, strict=True)),
        "finish_reasons": dict(reasons.most_common()),
        "cut_short": reasons["length"] / len(last),
        **_training(rows, ranks, micro_batch_tokens),
    }
    if "agent" in run.settings:
        turns = np.add.reduceat(rows.turns, first)
        summary |= {"rows": len(rows.group), "turns": {"mean": float(turns.mean()), "max": int(turns.max())}}
        if timed := [entry.metrics for entry in run.entries() if "tool_seconds/mean" in entry.metrics]:
            means, episodes = ([one[name] for one in timed] for name in ("tool_seconds/mean", "samples"))
            most = max(one["tool_seconds/max"] for one in timed)
            summary["tool_seconds"] = {"mean": float(np.average(means, weights=episodes)), "max": most}
    rewarded = last[~np.isnan(rows.reward[last])]
    # Under an agent that gives no reward, the episodes that spent a limit still have one. Their mean says nothing.
    only_limits = "score" not in run.settings and "stop" not in rows.finish_reason[rewarded]
    if len(rewarded) == len(last) or (len(rewarded) and not only_limits):
        summary |= _rewards(rows.group[rewarded].tolist(), rows.reward[rewarded].tolist())
    return summary


def _read(run: RunReader, prompt_columns: Collection[str]) -> _Rows:
    parts, has_agent = [], "agent" in run.settings
    plain = ("group", "sample", "engine", "finish_reason")
    more = ("prompt_ids", "response_ids", "reward", *("response_mask", "turns", "prompt_reward") * has_agent)
    for shard in run.shards([*plain, *more]):
        prompts, responses = (
            shard[name].combine_chunks().value_lengths().to_numpy() for name in ("prompt_ids", "response_ids")
        )
        written, turns, rewards = responses, np.ones(len(shard), np.int64), np.full(len(shard), math.nan)
        if has_agent:
            written = np.array([mask.sum() for mask in shard["response_mask"].to_numpy()], np.int32)
            turns = shard["turns"].to_numpy()
        present = {name for name in shard.column_names if shard[name].null_count < len(shard)}
        # A prompt's own `reward` becomes `prompt_reward` only in the batches where the agent gave one too.
        is_agents = has_agent and ("reward" not in prompt_columns or "prompt_reward" in present)
        if "reward" in present and ("score" in run.settings or is_agents):
            rewards = np.array(cells_of(shard, "reward"), float)
        parts.append(
            (*(shard[name].to_numpy() for name in plain), prompts, responses, written, turns, rewards)
        )
    return _Rows._make(map(np.concatenate, zip(*parts, strict=True)))


def _engines(run: RunReader, rows: _Rows) -> Summary:
    # An episode without a turn has no engine.
    seconds, idle = 0.0, dict.fromkeys(np.unique(rows.engine[rows.written > 0]).tolist(), 0.0)
    for entry in run.entries():
        seconds += entry.metrics["seconds"]
        for name, share in entry.metrics.items():
            if name.startswith("idle_share/"):
                engine = int(name.partition("/")[2])
                idle[engine] = idle.get(engine, 0.0) + share * entry.metrics["seconds"]
    return {
        "tokens": int(rows.written.sum()),
        "seconds": seconds,
        "tokens_per_second": int(rows.written.sum()) / seconds,
        "idle_share": sum(idle.values()) / max(len(idle), 1) / seconds,
        **total_work(run.entries()),
        "engines": [
            {"tokens": int(rows.written[rows.engine == engine].sum()), "idle_share": idle[engine] / seconds}
            for engine in sorted(idle)
        ],
    }


def _training(rows: _Rows, ranks: int, micro_batch_tokens: int) -> Summary:
    """How the first rows would fall on a trainer's ranks."""
    prompts, responses = rows.prompt_tokens[:PLANNED], rows.response_tokens[:PLANNED]
    lengths = prompts + responses
    cap = max(micro_batch_tokens, int(lengths.max()))
    placed = plan(lengths, ranks=ranks, max_tokens=cap)
    return {
        "micro_batch_tokens": cap,
        "ranks": [
            {"samples": sum(sizes), "tokens": sum(tokens), "micro_batches": sum(map(bool, sizes))}
            for sizes, tokens in zip(placed.sizes.tolist(), placed.tokens.tolist(), strict=True)
        ],
        # As int64 ids. Padded is the usual layout: the longest prompt and the longest response on every row.
        "packed_bytes": 8 * int(lengths.sum()),
        "padded_bytes": 8 * len(lengths) * int(prompts.max() + responses.max()),
    }


def _rewards(prompts: list[int], rewards: list[float]) -> Summary:
    """Given each sample's prompt and its reward."""
    by_prompt: defaultdict[int, list[float]] = defaultdict(list)
    for prompt, reward in zip(prompts, rewards, strict=True):
        by_prompt[prompt].append(reward)
    # Siblings are not independent draws, so the error is that of the prompts' means.
    means = list(map(statistics.fmean, by_prompt.values()))
    return {
        "reward": statistics.fmean(rewards),
        "reward_stderr": statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        "rewarded": len(rewards),
        "pass_at": pass_at(by_prompt.values()),
    }


def pass_at(by_prompt: Iterable[list[float]]) -> dict[int, float]:
    """For each k, the chance that k of a prompt's samples include a right one, over the prompts that have k.

    Drawing without replacement makes the estimate unbiased. With 1 right of 4, two draws both miss with the chance
    3/4 * 2/3, so pass@2 is 1/2.
    """
    kinds = Counter((len(rewards), sum(one < PASSING for one in rewards)) for rewards in by_prompt)
    passed: defaultdict[int, float] = defaultdict(float)
    counted: Counter[int] = Counter()
    for (samples, wrong), prompts in kinds.items():
        all_miss = 1.0
        for drawn in range(samples):
            all_miss *= max(wrong - drawn, 0) / (samples - drawn)
            passed[drawn + 1] += prompts * (1 - all_miss)
            counted[drawn + 1] += prompts
    return {k: passed[k] / counted[k] for k in sorted(counted)}


def show(summary: Summary, folder: Path) -> None:
    out = terminal.console()
    noun, unit = ("episodes", "rows") if "turns" in summary else ("samples", "samples")
    out.print(
        f"{summary['samples']:,} {noun}, {summary['tokens']:,} tokens in {summary['seconds']:.1f} s: "
        f"{summary['tokens_per_second']:,.0f} tokens/s"
    )
    for key, title in (("turns", "Turns"), ("tool_seconds", "Tool seconds")):
        if key in summary:
            out.print(f"{title}: mean {summary[key]['mean']:,.2f}, max {round(summary[key]['max'], 2):,}")
    work = [f"{summary['tokens_per_step']:.2f} tokens a step"] if "tokens_per_step" in summary else []
    if "cached_share" in summary:
        work.append(
            f"{summary['cached_share']:.0%} of input tokens cached, {summary['prefill_tokens']:,} prefilled"
        )
    if work:
        out.print("Engines: " + "; ".join(work))
    out.print("Lengths: " + ", ".join(f"{name} {value:,}" for name, value in summary["lengths"].items()))
    reasons = ", ".join(f"{reason} {count:,}" for reason, count in summary["finish_reasons"].items())
    out.print(f"Finish reasons: {terminal.plain(reasons)}\n")
    engines = [
        (index, one["tokens"], f"{one['idle_share']:.0%}") for index, one in enumerate(summary["engines"])
    ]
    out.print(terminal.table(["engine", "tokens", "idle"], engines))
    planned, cap = sum(rank["samples"] for rank in summary["ranks"]), summary["micro_batch_tokens"]
    out.print(f"\n{planned:,} {unit} for training, with prompts, in micro-batches of up to {cap:,} tokens:")
    ranks = [(index, *rank.values()) for index, rank in enumerate(summary["ranks"])]
    out.print(terminal.table(["rank", unit, "tokens", "micro-batches"], ranks))
    packed, padded = summary["packed_bytes"], summary["padded_bytes"]
    out.print(f"Token ids: {decimal(packed)} packed, {decimal(padded)} padded ({padded / packed:.1f}x)")
    if summary["skipped"]:
        out.print(f"\nSkipped {summary['skipped']:,} of {summary['prompts']:,} prompts as too long")
    out.print(f"\nSamples are in {terminal.plain(str(folder / 'samples'))}")
    if "reward" in summary:
        out.print(f"\nCut short by the budget: {summary['cut_short']:.1%}")
        chances, error = summary["pass_at"], summary["reward_stderr"]
        shown = [k for k in chances if k.bit_count() == 1 or k == len(chances)]
        out.print(", ".join(f"pass@{k} {chances[k]:.1%}" for k in shown))
        out.print(
            f"Mean reward: {summary['reward']:.4g}"
            + ("" if error is None else f" ± {error:.2g} (standard error over prompts)")
            + f", of the {summary['rewarded']:,} that have one" * (summary["rewarded"] < summary["samples"])
        )
