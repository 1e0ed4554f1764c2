"""Batch operations against a memcpy of the same bytes, their memory, and their growth with the rows.

python benchmarks/batch_memcpy.py [speed] [memory] [growth]
"""

import gc
import pickle
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import workloads

import tailrace as tr


def best_ms(operations: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Operations take turns, so that a slow spell of the machine hits them all."""
    gc.freeze()  # so that collecting between operations is quick
    best = dict.fromkeys(operations, float("inf"))
    for _ in range(rounds):
        for name, operation in operations.items():
            gc.collect()
            start = time.perf_counter()
            result = operation()
            best[name] = min(best[name], (time.perf_counter() - start) * 1000)
            del result
    return best


def operations(work: workloads.Workload) -> dict[str, Callable[[], object]]:
    batch = work.batch
    source, target = np.ones(work.payload, np.uint8), np.ones(work.payload, np.uint8)
    order = np.random.default_rng(0).permutation(len(batch))
    parts = [batch.take(rows) for rows in np.array_split(np.arange(len(batch)), 64)]
    plan = tr.plan(work.lengths, ranks=8, max_tokens=work.max_tokens)
    outputs = [[part["logprobs"].values for part in own] for own in batch.cut(plan)]
    rewards = batch.select("reward").take(order)
    return {
        "memcpy": lambda: np.copyto(target, source),
        "memcpy into new memory": source.copy,
        "memcpy into new bytes": source.tobytes,
        "concat of 64 parts": lambda: tr.Batch.concat(parts),
        "random reorder": lambda: batch.take(order),
        "plan and cut, 8 ranks": lambda: batch.cut(tr.plan(work.lengths, ranks=8)),
        "cut into micro-batches": lambda: batch.cut(plan),
        "restore per-token outputs": lambda: tr.Batch.restore(outputs, plan, lengths=work.lengths),
        "join a column by id": lambda: batch.drop("reward").join(rewards),
        "bytes and back": lambda: tr.Batch.from_bytes(batch.to_bytes()),
        "pickle and back": lambda: pickle.loads(pickle.dumps(batch, 5)),
    }


def speed() -> None:
    for make in (workloads.big, workloads.small):
        work = make()
        times = best_ms(operations(work), 7)
        print(f"\n{work.name}: {len(work.batch):,} rows, {work.payload / 1e6:.0f} MB")
        for name, ms in times.items():
            print(f"  {name:28}{ms:8.1f} ms {ms / times['memcpy']:6.2f}x")


def memory() -> None:
    print("\nmemory held over payload")
    for make in (workloads.big, workloads.small):
        make()  # loads the modules
        tracemalloc.start()  # sees every tensor here, since numpy allocated them
        work = make()
        name, payload, batch = work.name, work.payload, work.batch
        del work
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        print(f"  {name:8}{held / payload:.3f}x measured, {batch.nbytes / payload:.3f}x by nbytes")


def growth() -> None:
    for sizes in (
        [partial(workloads.big, prompts=prompts) for prompts in (256, 2560)],
        [partial(workloads.small, rows=rows) for rows in (65536, 655360)],
    ):
        few, many = (make() for make in sizes)
        before, after = best_ms(operations(few), 3), best_ms(operations(many), 3)
        print(f"\n{few.name}: from {len(few.batch):,} to {len(many.batch):,} rows")
        for name in before:
            print(
                f"  {name:28}{before[name]:8.1f} ms {after[name]:8.1f} ms {after[name] / before[name]:6.1f}x"
            )


if __name__ == "__main__":
    torch.set_num_threads(1)
    measures = {"speed": speed, "memory": memory, "growth": growth}
    for chosen in sys.argv[1:] or measures:
        measures[chosen]()
