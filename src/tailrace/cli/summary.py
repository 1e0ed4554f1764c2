"""The closing summary of `tailrace rollout`."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tailrace.cli import terminal

if TYPE_CHECKING:
    from tailrace.batch import Batch


def summarize(
    batch: "Batch", progress: Mapping[str, Any], *, ranks: int, micro_batch_tokens: int
) -> dict[str, Any]:
    import numpy as np

    from tailrace.balance import plan

    prompts, responses = batch["prompt_ids"].lengths, batch["response_ids"].lengths
    lengths = prompts + responses
    cap = max(micro_batch_tokens, int(lengths.max()))
    placed = plan(lengths, ranks=ranks, max_tokens=cap)
    seconds = progress["seconds"]
    engines = [
        {"tokens": engine["tokens"], "idle_share": engine["idle_seconds"] / seconds}
        for engine in progress["engines"]
    ]
    percentiles = np.percentile(responses, [50, 90, 99, 100], method="higher").tolist()
    return {
        "samples": len(batch),
        "tokens": int(responses.sum()),
        "seconds": seconds,
        "tokens_per_second": sum(engine["tokens"] for engine in engines) / seconds,
        "idle_share": sum(engine["idle_share"] for engine in engines) / len(engines),
        "engines": engines,
        "lengths": dict(zip(("p50", "p90", "p99", "max"), percentiles, strict=True)),
        "finish_reasons": dict(Counter(batch["finish_reason"]).most_common()),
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
        "padded_bytes": 8 * len(batch) * int(prompts.max() + responses.max()),
    }


def show(summary: Mapping[str, Any]) -> None:
    out = terminal.console()
    out.print(
        f"{summary['samples']:,} samples, {summary['tokens']:,} tokens in {summary['seconds']:.1f} s: "
        f"{summary['tokens_per_second']:,.0f} tokens/s"
    )
    out.print("Lengths: " + ", ".join(f"{name} {value:,}" for name, value in summary["lengths"].items()))
    reasons = ", ".join(f"{reason} {count:,}" for reason, count in summary["finish_reasons"].items())
    out.print(f"Finish reasons: {terminal.plain(reasons)}\n")
    engines = [
        (index, one["tokens"], f"{one['idle_share']:.0%}") for index, one in enumerate(summary["engines"])
    ]
    out.print(terminal.table(["engine", "tokens", "idle"], engines))
    out.print(
        f"\nFor training, with prompts, in micro-batches of up to {summary['micro_batch_tokens']:,} tokens:"
    )
    ranks = [(index, *rank.values()) for index, rank in enumerate(summary["ranks"])]
    out.print(terminal.table(["rank", "samples", "tokens", "micro-batches"], ranks))
    packed, padded = summary["packed_bytes"], summary["padded_bytes"]
    out.print(
        f"Token ids: {terminal.size(packed)} packed, {terminal.size(padded)} padded ({padded / packed:.1f}x)"
    )
