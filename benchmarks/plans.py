"""`plan` beside verl's partitioner and micro-batcher, and against lower bounds. See docs/benchmarks.md.

Runs in the peers' environment, prints Markdown tables, and exits 1 if a target is missed.
"""

import heapq
import time
from functools import partial

import numpy as np
import torch
from targets import exit_with
from tensordict import TensorDict
from verl.utils.seqlen_balancing import get_seqlen_balanced_partitions, rearrange_micro_batches

from tailrace.balance import attention_cost, plan

SEEDS = range(5)


def big(rows=4096, seed=0):
    """Prompts of 100 to 300 tokens with 8 long-tailed responses each."""
    random = np.random.default_rng(seed)
    responses = np.minimum(random.lognormal(np.log(1500), 0.8, rows), 16384).astype(np.int64)
    return np.repeat(random.integers(100, 301, rows // 8), 8) + responses


def small(rows=65536, seed=0):
    return np.random.default_rng(seed).integers(32, 97, rows)


CAPS = {big: 32768, small: 8192}


def timed(call, repeats=3):
    """The best time in milliseconds, and the result. A call that takes over a second runs once."""
    times = []
    while len(times) < repeats and sum(times) < 1:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return 1000 * min(times), result


def table(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def loads(costs, indices):
    return np.array([[costs[batch].sum() for batch in rank] for rank in indices])


def waiting(step_loads):
    """How much longer the steps take than the mean rank's work."""
    return step_loads.max(axis=0).sum() / step_loads.sum(axis=1).mean() - 1


def partitions():
    table(
        "Partitions",
        "rows, parts",
        "counts",
        "plan, ms",
        "verl, ms",
        "speed-up",
        "plan / mean",
        "verl / mean",
    )
    for make, rows, parts in [(big, 512, 64), (big, 4096, 8), (big, 4096, 256), (small, 65536, 8)]:
        lengths = make(rows).tolist()
        for equal in (False, True):
            ours_ms, ours = timed(partial(plan, lengths, ranks=parts, equal_rows=equal))
            verl_ms, verl = timed(partial(get_seqlen_balanced_partitions, lengths, parts, equal))
            heaviest = ours.tokens.max(), loads(np.array(lengths), [verl]).max()
            row(
                f"{make.__name__} {rows:,}, {parts}",
                "equal" if equal else "free",
                f"{ours_ms:.1f}",
                f"{verl_ms:,.1f}",
                f"{verl_ms / ours_ms:.1f}x",
                *(f"{load * parts / sum(lengths):.4f}" for load in heaviest),
            )
            yield "partitions within 0.1% of verl's", heaviest[0] <= 1.001 * heaviest[1]
            yield "free partitions 4x faster than verl's", equal or rows < 4096 or verl_ms >= 4 * ours_ms


def many_partitions():
    table("Heaviest part, plan's over verl's", "lengths", "inputs", "lighter", "heavier", "worst")
    random = np.random.default_rng(0)
    shapes = {
        "0 to 9": lambda rows: random.integers(0, 10, rows),
        "32 to 96": lambda rows: random.integers(32, 97, rows),
        "1 to 1,000,000": lambda rows: random.integers(1, 10**6, rows),
        "long-tailed": lambda rows: random.lognormal(7, 1, rows).astype(np.int64),
        "four values": lambda rows: random.choice(random.integers(1, 500, 4), rows),
    }
    for name, draw in shapes.items():
        ratios = []
        for trial in range(400):
            parts, equal = int(random.choice([2, 3, 4, 8, 16, 32])), bool(trial % 2)
            lengths = draw(parts * random.integers(1, 11) + (0 if equal else random.integers(parts)))
            verl = loads(lengths, [get_seqlen_balanced_partitions(lengths.tolist(), parts, equal)])
            ratios.append(plan(lengths, ranks=parts, equal_rows=equal).tokens.max() / max(verl.max(), 1))
        ratios = np.array(ratios)
        row(name, len(ratios), (ratios < 1).sum(), (ratios > 1).sum(), f"{ratios.max():.4f}")
        yield "partitions within 0.1% of verl's", ratios.max() <= 1.001


def steps():
    table(
        "Steps, worst of 5 seeds", "workload", "ranks", "lower bound", "steps over", "waiting", "worst step"
    )
    for make, cap in CAPS.items():
        for ranks in (1, 8, 64):
            plans = [plan(make(seed=seed), ranks=ranks, max_tokens=cap).tokens for seed in SEEDS]
            bounds = [-(-tokens.sum() // (ranks * cap)) for tokens in plans]
            over = max(tokens.shape[1] - bound for tokens, bound in zip(plans, bounds, strict=True))
            worst = max((tokens.max(axis=0) / tokens.mean(axis=0)).max() for tokens in plans) - 1
            span = "-".join(map(str, sorted({min(bounds), max(bounds)})))
            row(make.__name__, ranks, span, over, f"{max(map(waiting, plans)):.3%}", f"{worst:.3%}")
            yield "steps within 1% or one of the lower bound", over <= max(1, min(bounds) / 100)


def verl_plan(lengths, ranks, cap):
    """verl's two stages. The ranks agree on a step count, as they do by all-reduce in a real job."""
    work = 24576 * lengths + lengths**2
    shares = [np.array(share) for share in get_seqlen_balanced_partitions(work.tolist(), ranks, True)]
    batches = []
    for share in shares:
        # Tokens of no width: verl reads the offsets, and has no payload to copy.
        rows = [torch.empty(length, 0) for length in lengths[share]]
        tokens = torch.nested.nested_tensor(rows, layout=torch.jagged)
        batches.append(TensorDict({"input_ids": tokens}, batch_size=len(share)))
    cuts = [rearrange_micro_batches(batch, cap)[1] for batch in batches]
    while len(set(map(len, cuts))) > 1:
        most = max(map(len, cuts))
        cuts = [rearrange_micro_batches(batch, cap, min_num_micro_batch=most)[1] for batch in batches]
    return [[share[rows] for rows in cut] for share, cut in zip(shares, cuts, strict=True)]


def against_verl():
    table("Big workload on 8 ranks, by verl's cost and with equal rows", "planner", "steps", "waiting")
    lengths, cost = big(), attention_cost(4096)
    ours = plan(lengths, ranks=8, max_tokens=CAPS[big], equal_rows=True, cost=cost).indices
    verl = verl_plan(lengths, 8, CAPS[big])
    for name, indices in (("plan", ours), ("verl", verl)):
        row(name, len(indices[0]), f"{waiting(loads(cost(lengths), indices)):.3%}")
    yield "no more steps than verl", len(ours[0]) <= len(verl[0])


def sort_and_heap(lengths, parts):
    heap = [(0, part) for part in range(parts)]
    for length in sorted(lengths, reverse=True):
        load, part = heap[0]
        heapq.heapreplace(heap, (load + length, part))


def whole_plan(lengths, **options):
    result = plan(lengths, **options)
    return result.indices, result.inverse


def speed():
    table("65,536 rows on 64 ranks, worst of 5 seeds", "workload", "plan, ms", "sort and heap, ms", "ratio")
    for make, cap in CAPS.items():
        pairs = []
        for seed in SEEDS:
            lengths = make(65536, seed).tolist()
            ours_ms, _ = timed(partial(whole_plan, lengths, ranks=64, max_tokens=cap))
            pairs.append((ours_ms, timed(partial(sort_and_heap, lengths, 64))[0]))
        ours_ms, floor_ms = max(pairs, key=lambda pair: pair[0] / pair[1])
        row(make.__name__, f"{ours_ms:.0f}", f"{floor_ms:.0f}", f"{ours_ms / floor_ms:.1f}x")
        yield "a whole plan under 10x a sort and a heap pass", ours_ms < 10 * floor_ms


def scaling():
    table("Ten times the rows, on 8 ranks", "workload", "call", "ms", "ms at 10x", "ratio")
    for make, cap in CAPS.items():
        lengths = make()
        calls = {
            "partition": {},
            "plan": {"max_tokens": cap},
            "plan, equal rows": {"max_tokens": cap, "equal_rows": True},
            "plan, attention cost": {"max_tokens": cap, "cost": attention_cost(4096)},
        }
        for name, options in calls.items():
            once, tenfold = (
                timed(partial(whole_plan, rows, ranks=8, **options))[0]
                for rows in (lengths, make(10 * len(lengths)))
            )
            row(make.__name__, name, f"{once:.1f}", f"{tenfold:.0f}", f"{tenfold / once:.1f}x")
            yield "ten times the rows within 15x the time", tenfold <= 15 * once


def main():
    parts = (partitions, many_partitions, steps, against_verl, speed, scaling)
    exit_with(result for part in parts for result in part())


if __name__ == "__main__":
    main()
