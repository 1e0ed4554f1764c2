"""Batch beside a memcpy, verl's DataProto and a jagged TensorDict, on one thread. See docs/benchmarks.md.

Runs in the peers' environment, prints Markdown tables, and exits 1 if a target is missed. Arguments choose
among the parts: speed, memory, growth.
"""

import gc
import os
import pickle
import sys
import time
import tracemalloc
from unittest import mock

import numpy as np
import torch
import workloads
from plans import row, table
from targets import exit_with
from tensordict import TensorDict
from verl import DataProto
from verl.utils import tensordict_utils
from verl.utils.seqlen_balancing import get_seqlen_balanced_partitions

import tailrace as tr

RAGGED = ("tokens", "logprobs", "mask")
CONCAT, REORDER = "concat of 64 parts", "random reorder"
SPLIT, BYTES = "balanced 8-way split", "bytes and back"


def best_ms(call, *, repeats=9, budget=0.6):
    """The best of `repeats` calls, or of as many as start within `budget` seconds.

    There are two at least, since a virtual machine takes seconds over memory that it has never touched.
    """
    times = []
    while len(times) < 2 or (len(times) < repeats and sum(times[1:]) < budget):
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
        del result
    return 1000 * min(times)


def shuffled(work):
    return np.random.default_rng(0).permutation(len(work.batch))


def in_parts(batch):
    return [batch.take(rows) for rows in np.split(np.arange(len(batch)), 64)]


def strings(batch):
    return {"id": np.array(list(batch.ids), object), "answer": np.array(batch["answer"], object)}


def verl_order(work):
    """Equal counts are by far the quicker of verl's two methods."""
    return np.concatenate(get_seqlen_balanced_partitions(work.lengths.tolist(), 8, True))


def pickled(value):
    return pickle.loads(pickle.dumps(value, 5))


def memcpy_calls(work):
    source, target = np.ones(work.payload, np.uint8), np.ones(work.payload, np.uint8)
    return {"memcpy": lambda: np.copyto(target, source), "memcpy into new memory": source.copy}


def batch_calls(work):
    batch, order, parts = work.batch, shuffled(work), in_parts(work.batch)
    return {
        CONCAT: lambda: tr.Batch.concat(parts),
        REORDER: lambda: batch.take(order),
        SPLIT: lambda: batch.cut(tr.plan(work.lengths, ranks=8)),
        BYTES: lambda: tr.Batch.from_bytes(batch.to_bytes()),
    }


def as_dataproto(work):
    """The least that a DataProto can hold: one side padded, and lengths in place of an attention mask."""
    tensors = {"reward": work.batch["reward"], "length": torch.from_numpy(work.lengths)}
    real = np.arange(work.lengths.max()) < work.lengths[:, None]
    for name in RAGGED:
        values = work.batch[name].values.numpy()
        padded = np.zeros(real.shape, values.dtype)
        padded[real] = values
        tensors[name] = torch.from_numpy(padded)
    return DataProto.from_dict(tensors, strings(work.batch))


def dataproto_calls(work):
    proto, order = as_dataproto(work), shuffled(work)
    parts = proto.chunk(64)

    def through_numpy():
        """verl's serializer that skips torch.save."""
        with mock.patch.dict(os.environ, VERL_DATAPROTO_SERIALIZATION_METHOD="numpy"):
            return pickled(proto)

    return {
        CONCAT: lambda: DataProto.concat(parts),
        REORDER: lambda: proto[order],
        SPLIT: lambda: proto[verl_order(work)].chunk(8),
        BYTES: through_numpy,
    }


def as_jagged(batch):
    """Strings go beside the TensorDict in arrays, which are much quicker than its own NonTensorStack."""
    tensors = {
        name: torch.nested.nested_tensor_from_jagged(batch[name].values, offsets)
        for offsets in [torch.tensor(batch["tokens"].offsets)]
        for name in RAGGED
    }
    return TensorDict({**tensors, "reward": batch["reward"]}, [len(batch)]), strings(batch)


def jagged_calls(work):
    """torch can neither index nor concatenate jagged rows, so this goes through verl's functions."""
    (data, cells), order = as_jagged(work.batch), shuffled(work)
    parts, part_cells = zip(*map(as_jagged, in_parts(work.batch)), strict=True)

    def concat():
        joined = {name: np.concatenate([part[name] for part in part_cells]) for name in cells}
        return tensordict_utils.concat_tensordict(list(parts)), joined

    def take(rows):
        taken = tensordict_utils.index_select_tensor_dict(data, torch.from_numpy(rows))
        return taken, {name: array[rows] for name, array in cells.items()}

    def split():
        taken, own = take(verl_order(work))
        return tensordict_utils.chunk_tensordict(taken, 8), [np.split(array, 8) for array in own.values()]

    return {CONCAT: concat, REORDER: lambda: take(order), SPLIT: split, BYTES: lambda: pickled((data, cells))}


def speed():
    for make, limit in ((workloads.big, 2.5), (workloads.small, 8)):
        work = make()
        floor, ours, proto, jagged = (
            {name: best_ms(call) for name, call in calls(work).items()}
            for calls in (memcpy_calls, batch_calls, dataproto_calls, jagged_calls)
        )
        title = f"{work.name}: {len(work.batch):,} rows, {work.payload / 1e6:.0f} MB; "
        title += "; ".join(f"{name} {ms:.1f} ms" for name, ms in floor.items())
        table(title, "ms", "Batch", "DataProto", "TensorDict", "Batch / memcpy", "best peer / Batch")
        lead = {name: min(proto[name], jagged[name]) / ms for name, ms in ours.items()}
        for name, ms in ours.items():
            peers = (f"{peer[name]:,.0f}" for peer in (proto, jagged))
            row(name, f"{ms:.1f}", *peers, f"{ms / floor['memcpy']:.1f}x", f"{lead[name]:.1f}x")
        for name in (CONCAT, REORDER):
            yield f"{work.name} {name} within {limit}x a memcpy", ours[name] <= limit * floor["memcpy"]
        yield f"{work.name} split 5x faster than any peer", lead[SPLIT] >= 5
        if make is workloads.big:
            yield "big bytes and back 10x faster than a DataProto", proto[BYTES] >= 10 * ours[BYTES]


def held(build):
    """The bytes that stay allocated. tracemalloc sees the tensors too, since numpy allocated them all."""
    tracemalloc.start()
    value = build()
    gc.collect()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del value
    return size


def memory():
    table("Memory over the payload, with ids and strings", "workload", "Batch", "DataProto", "TensorDict")
    for make, limit in ((workloads.big, 1.02), (workloads.small, 1.15)):
        work = make()
        builds = (
            lambda make=make: make().batch,
            lambda make=make: as_dataproto(make()),
            lambda make=make: as_jagged(make().batch),
        )
        ratios = [held(build) / work.payload for build in builds]
        row(work.name, *(f"{ratio:.3f}x" for ratio in ratios))
        yield f"{work.name} memory within {limit}x the payload", ratios[0] <= limit


def floor_calls(work):
    """What grows with the rows whatever holds them: caches that no longer fit, and memory from the system."""
    cells, order, raw = strings(work.batch)["answer"], shuffled(work), np.ones(work.payload, np.uint8)
    return memcpy_calls(work) | {
        "numpy: reorder the strings": lambda: cells[order],
        "numpy: in-band pickle and back": lambda: pickled(raw),
    }


def all_calls(work):
    batch, plan = work.batch, tr.plan(work.lengths, ranks=8, max_tokens=work.max_tokens)
    outputs = [[part["logprobs"].values for part in own] for own in batch.cut(plan)]
    rewards = batch.select("reward").take(shuffled(work))
    unmoved = np.arange(len(batch))

    def out_of_band():
        buffers = []
        return pickle.loads(pickle.dumps(batch, 5, buffer_callback=buffers.append), buffers=buffers)

    return batch_calls(work) | {
        "take every row in order": lambda: batch.take(unmoved),
        "cut into micro-batches": lambda: batch.cut(plan),
        "restore per-token outputs": lambda: tr.Batch.restore(outputs, plan, lengths=work.lengths),
        "join a column by id": lambda: batch.drop("reward").join(rewards),
        "in-band pickle and back": lambda: pickled(batch),
        "out-of-band pickle and back": out_of_band,
    }


def growth():
    table("Ten times the rows", "workload", "call", "ms", "ms at 10x", "ratio")
    for make, size in ((workloads.big, {"prompts": 5120}), (workloads.small, {"rows": 655360})):
        works = make(), make(**size)
        for calls in (floor_calls, all_calls):
            few, many = map(calls, works)
            for name in few:  # one size right after the other, so that a slow spell of the machine hits both
                ms, tenfold = best_ms(few[name]), best_ms(many[name])
                row(make.__name__, name, f"{ms:.2f}", f"{tenfold:,.1f}", f"{tenfold / ms:.1f}x")
                if calls is all_calls:
                    yield f"{make.__name__} {name} within 15x at ten times the rows", tenfold <= 15 * ms


def main():
    torch.set_num_threads(1)
    gc.freeze()  # or each full collection would walk all that verl imports
    parts = {part.__name__: part for part in (speed, memory, growth)}
    exit_with(result for name in sys.argv[1:] or parts for result in parts[name]())


if __name__ == "__main__":
    main()
