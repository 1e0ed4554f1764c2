"""`gather_rows` against zeros + all_reduce, and `rebalance` against the best possible, on gloo over loopback.

    python benchmarks/collectives.py [TRACE]

TRACE is a CSV of response lengths, as `tailrace simulate` reads it. Without it, the lengths are synthetic.
"""

import argparse
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from targets import exit_with

import tailrace as tr
from tailrace.collectives import gather_rows, rebalance
from tailrace.collectives.targets import targets
from tailrace.engines.simulated.traces import read_trace

RANKS = 4
WIDTH = 16  # float32 values in a row
# Each size with its bytes, the calls to time, and the speed-up that is its target.
SIZES = [("1 KB", 2**10, 50, 1.0), ("1 MB", 2**20, 30, 1.5), ("64 MB", 2**26, 3, 2.0)]
BATCHES, N = 10, 8


def show(*cells):
    if dist.get_rank() == 0:
        print(*(["|", " | ".join(map(str, cells)), "|"] if len(cells) > 1 else cells), flush=True)


def table(title, *names):
    show(f"\n{title}\n")
    show(*names)
    show(*["---"] * len(names))


def timed(call):
    """The slowest rank's milliseconds, and the result."""
    dist.barrier()
    start = time.perf_counter()
    result = call()
    spent = torch.tensor(1000 * (time.perf_counter() - start))
    dist.all_reduce(spent, dist.ReduceOp.MAX)
    return spent.item(), result


def zeros_and_all_reduce(tensor):
    """NeMo-RL's method: exchange counts, write one's own rows into zeros, and sum."""
    counts = [torch.empty(1, dtype=torch.int64) for _ in range(RANKS)]
    dist.all_gather(counts, torch.tensor([len(tensor)]))
    counts = torch.cat(counts).tolist()
    output = tensor.new_zeros(sum(counts), *tensor.shape[1:])
    output.split(counts)[dist.get_rank()].copy_(tensor)
    dist.all_reduce(output)
    return output


def gathers():
    names = (
        "a rank's mean",
        "rows",
        "zeros + all_reduce, ms",
        "gather_rows, ms",
        "speed-up",
        "first calls",
    )
    table(f"Gathers on {RANKS} ranks: the median of the slowest rank's time", *names)
    results = []
    for name, size, calls, target in SIZES:
        for spread, shares in (("even", [1, 1, 1, 1]), ("13:1:1:1", [3.25, 0.25, 0.25, 0.25])):
            tensor = torch.rand(int(size * shares[dist.get_rank()]) // (4 * WIDTH), WIDTH)
            methods = [partial(zeros_and_all_reduce, tensor), partial(gather_rows, tensor)]
            assert torch.equal(*(method() for method in methods))
            # Each method runs several times in a row. Its first call may have to get memory from a hypervisor.
            runs = np.array(
                [[[timed(one)[0] for _ in range(1 + calls)] for one in methods] for _ in range(2)]
            )
            (theirs, ours), first = np.median(runs[..., 1:], axis=(0, 2)), runs[..., 0].mean(axis=0)
            results.append((f"{target:g}x zeros + all_reduce at {name}, {spread}", theirs / ours >= target))
            times = f"{theirs:,.1f}", f"{ours:,.1f}", f"{theirs / ours:.1f}x"
            show(name, spread, *times, f"{first[0] / first[1]:.1f}x")
    return results


def draw(trace, rows, seed):
    """The lengths of a rollout batch: siblings are adjacent, and so start on the same rank."""
    random = np.random.default_rng(seed)
    prompts = random.choice(len(trace.lengths), rows // N, replace=rows // N > len(trace.lengths))
    return np.concatenate(
        [trace.prompt_tokens[one] + random.choice(trace.lengths[one], N) for one in prompts]
    )


def rebalance_rows(lengths, homes):
    """Where the rows went, with tokens and logprobs as their payload, and how long that took."""
    own = np.flatnonzero(homes == dist.get_rank())
    tokens = tr.Ragged.from_lengths(torch.ones(lengths[own].sum(), dtype=torch.int64), lengths[own])
    batch = tr.Batch({"tokens": tokens, "logprobs": tokens.to(torch.float32), "row": own})
    spent, moved = timed(partial(rebalance, batch, by="tokens"))
    rows = gather_rows(moved.batch["row"])
    assert np.array_equal(gather_rows(torch.from_numpy(moved.batch["tokens"].lengths)), lengths[rows])
    return spent, gather_rows(torch.full([len(moved.batch)], dist.get_rank()))[rows.argsort()].numpy()


def choose_only(lengths, homes):
    return timed(partial(targets, lengths.astype(float), homes, homes.max() + 1, 0.005))


def rebalances(trace, source):
    names = "ranks", "rows", "before", "after", "tokens moved", "surplus", "ms"
    table(
        f"rebalance on {source}: the heaviest rank over the lower bound, worst of {BATCHES} batches", *names
    )
    for ranks, rows in ((RANKS, 64), (RANKS, 512), (RANKS, 4096), (64, 512), (64, 4096)):
        results = []
        for seed in range(BATCHES):
            lengths, homes = draw(trace, rows, seed), np.repeat(np.arange(ranks), rows // ranks)
            spent, places = (rebalance_rows if ranks == RANKS else choose_only)(lengths, homes)
            before, after = np.bincount(homes, lengths), np.bincount(places, lengths)
            bound = max(before.mean(), lengths.max())
            moved, surplus = lengths[places != homes].sum(), (before - bound).clip(0).sum()
            results.append(
                [
                    before.max() / bound,
                    after.max() / bound,
                    moved / before.sum(),
                    surplus / before.sum(),
                    spent,
                ]
            )
        (before, after), (moved, surplus, spent) = np.max(results, axis=0)[:2], np.mean(results, axis=0)[2:]
        label = ranks if ranks == RANKS else f"{ranks}, choice only"
        show(
            label,
            f"{rows:,}",
            f"{before:.3f}",
            f"{after:.4f}",
            f"{moved:.1%}",
            f"{surplus:.1%}",
            f"{spent:.0f}",
        )


def run(rank, folder, trace, source):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    results = gathers()
    rebalances(trace, source)
    dist.destroy_process_group()
    if rank == 0:
        Path(folder, "results").write_text(json.dumps(results, default=bool))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?")
    path = parser.parse_args().trace
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = (
            folder,
            read_trace(path),
            Path(path).name if path else "synthetic lengths (no trace was given)",
        )
        torch.multiprocessing.start_processes(run, arguments, RANKS, start_method="fork")
        exit_with(json.loads(Path(folder, "results").read_text()))
