"""The closing summary of `tailrace rollout`."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tailrace.balance import plan
from tailrace.cli import terminal
from tailrace.cli.rewards import summarize_rewards
from tailrace.runs import RunReader
from tailrace.runs.rows import COLUMNS, samples_of, written
from tailrace.runs.work import total_work

PLANNED = 16_384  # the first rows stand for a trainer's batch


def summarize(
    run: RunReader, prompt_columns: Collection[str], *, ranks: int, micro_batch_tokens: int
) -> dict[str, Any]:
    """Of the whole folder, which may have been written in several sittings."""
    counts: Counter[int] = Counter()
    reasons: Counter[str] = Counter()
    made: Counter[int] = Counter()
    pairs: list[tuple[int, int]] = []
    for shard in run.shards(["prompt_ids", "finish_reason", "engine", *COLUMNS]):
        sizes = [
            shard[name].combine_chunks().value_lengths().to_pylist()
            for name in ("prompt_ids", "response_ids")
        ]
        samples, ends = samples_of(shard, len(shard)), shard["finish_reason"].to_pylist()
        counts.update(sample.tokens or 0 for sample in samples)
        reasons.update(ends[sample.rows[-1]] for sample in samples)
        for engine, length in zip(shard["engine"].to_pylist(), written(shard, len(shard)), strict=True):
            if length:  # an episode without a turn has no engine
                made[engine] += length
        pairs += list(zip(*sizes, strict=True))[: PLANNED - len(pairs)]
    seconds, idle = 0.0, dict.fromkeys(made, 0.0)
    for entry in run.entries():
        seconds += entry.metrics["seconds"]
        for name, share in entry.metrics.items():
            if name.startswith("idle_share/"):
                engine = int(name.partition("/")[2])
                idle[engine] = idle.get(engine, 0.0) + share * entry.metrics["seconds"]

    prompts, responses = np.array(pairs).T
    lengths = prompts + responses
    cap = max(micro_batch_tokens, int(lengths.max()))
    placed = plan(lengths, ranks=ranks, max_tokens=cap)
    values, weights = np.array(sorted(counts.items())).T
    percentiles = values[
        np.searchsorted(weights.cumsum(), np.array([50, 90, 99, 100]) * counts.total() / 100)
    ]
    return {
        "samples": counts.total(),
        "tokens": made.total(),
        "seconds": seconds,
        "tokens_per_second": made.total() / seconds,
        "idle_share": sum(idle.values()) / max(len(idle), 1) / seconds,
        **total_work(run.entries()),
        "engines": [
            {"tokens": made[engine], "idle_share": idle[engine] / seconds} for engine in sorted(idle)
        ],
        "lengths": dict(zip(("p50", "p90", "p99", "max"), percentiles.tolist(), strict=True)),
        "finish_reasons": dict(reasons.most_common()),
        "cut_short": reasons["length"] / counts.total(),
        "micro_batch_tokens": cap,
        "ranks": [
            {
                "samples": int(sizes.sum()),
                "tokens": int(tokens.sum()),
                "micro_batches": int((sizes > 0).sum()),
            }
            for sizes, tokens in zip(placed.sizes, placed.tokens, strict=True)
        ],
        # As int64 ids. Padded is the usual layout: the longest prompt and the longest response on every row.
        "packed_bytes": 8 * int(lengths.sum()),
        "padded_bytes": 8 * len(pairs) * int(prompts.max() + responses.max()),
        **(_summarize_episodes(run) if "agent" in run.settings else {}),
        **summarize_rewards(run, prompt_columns),
    }


def _summarize_episodes(run: RunReader) -> dict[str, Any]:
    """What an agent adds to the summary. An episode counts once, however many rows it has."""
    rows, turns = 0, []
    for shard in run.shards(COLUMNS):
        rows += len(shard)
        turns += [sample.turns or 0 for sample in samples_of(shard, len(shard))]
    figures: dict[str, Any] = {"rows": rows, "turns": {"mean": sum(turns) / len(turns), "max": max(turns)}}
    if timed := [entry.metrics for entry in run.entries() if "tool_seconds/mean" in entry.metrics]:
        means, episodes = ([one[name] for one in timed] for name in ("tool_seconds/mean", "samples"))
        figures["tool_seconds"] = {
            "mean": float(np.average(means, weights=episodes)),
            "max": max(one["tool_seconds/max"] for one in timed),
        }
    return figures


def show(summary: Mapping[str, Any]) -> None:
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
    out.print(
        f"Token ids: {terminal.size(packed)} packed, {terminal.size(padded)} padded ({padded / packed:.1f}x)"
    )


def show_rewards(summary: Mapping[str, Any]) -> None:
    if "reward" not in summary:
        return
    out, most = terminal.console(), max(summary["pass_at"])
    error = (
        ""
        if summary["reward_stderr"] is None
        else f" ± {summary['reward_stderr']:.2g} (standard error over prompts)"
    )
    some = f", of the {summary['rewarded']:,} that have one" * (summary["rewarded"] < summary["samples"])
    shown = [k for k in summary["pass_at"] if k == most or k.bit_count() == 1]
    out.print(f"\nCut short by the budget: {summary['cut_short']:.1%}")
    out.print(", ".join(f"pass@{k} {summary['pass_at'][k]:.1%}" for k in shown))
    out.print(f"Mean reward: {summary['reward']:.4g}{error}{some}")
