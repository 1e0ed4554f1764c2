"""The stores beside TransferQueue, on one Ray node. Name parts to run only those: see PARTS."""

import gc
import os
import pickle
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import workloads

import tailrace as tr

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import loopback

RAGGED = ("tokens", "logprobs", "mask")


def read_all(tensors, strings):
    """Touch every byte that was fetched, since a mapped page costs nothing until it is read."""
    total = sum(map(len, strings))
    for tensor in tensors:
        raw = tensor.numpy().reshape(-1).view(np.uint8)
        whole = len(raw) - len(raw) % 8
        total += int(np.add.reduce(raw[:whole].view(np.uint64))) + int.from_bytes(raw[whole:], "little")
    return total


class Ours:
    def __init__(self, store):
        self.store = store

    def prepare(self, batch):
        return batch

    def put(self, batch):
        return self.store.put(batch)

    def get(self, meta):
        batch = self.store.get(meta)
        return read_all([*(batch[name].values for name in RAGGED), batch["reward"]], batch["answer"])

    def drop(self, meta):
        self.store.drop(meta)


class Peer:
    """Through its client, which is its shortest path, with jagged tensors that are made beforehand."""

    def __init__(self):
        import transfer_queue

        transfer_queue.init()
        self.client, self.close = transfer_queue.get_client(), transfer_queue.close

    def prepare(self, batch):
        from tensordict import NonTensorStack, TensorDict

        offsets = torch.tensor(batch["tokens"].offsets)
        fields = {
            name: torch.nested.nested_tensor_from_jagged(batch[name].values, offsets) for name in RAGGED
        }
        fields |= {"reward": batch["reward"], "answer": NonTensorStack(*batch["answer"])}
        return TensorDict(fields, batch_size=len(batch))

    def put(self, data):
        return self.client.put(data, partition_id="train")

    def get(self, meta):
        data = self.client.get_data(meta)
        tensors = [data[name] for name in (*RAGGED, "reward")]
        return read_all([t.values() if t.is_nested else t for t in tensors], list(data["answer"]))

    def drop(self, meta):
        self.client.clear_samples(meta)


def put_and_get(side, data, expected):
    start = time.perf_counter()
    meta = side.put(data)
    middle = time.perf_counter()
    total = side.get(meta)
    end = time.perf_counter()
    assert total == expected
    side.drop(meta)
    return 1000 * (middle - start), 1000 * (end - middle)


def compare(sides, batch, turns, repeats):
    """Each side's median put and get. They take turns, so that a slow spell of the machine hits all."""
    expected = read_all([*(batch[name].values for name in RAGGED), batch["reward"]], batch["answer"])
    data, times = [side.prepare(batch) for side in sides], [[] for _ in sides]
    for _ in range(turns):
        for side, own, found in zip(sides, data, times, strict=True):
            gc.collect()
            found += [put_and_get(side, own, expected) for _ in range(repeats)]
    return [[statistics.median(column) for column in zip(*found, strict=True)] for found in times]


def speed(names):
    big = workloads.big().batch
    sample = big.take([np.argsort(big["tokens"].lengths)[len(big) // 2]])
    # The small batch gets one round, since the peer is slow on many rows.
    cases = {"big": (big, 3, 1), "small": (workloads.small().batch, 1, 1), "sample": (sample, 6, 30)}
    with loopback.cluster(object_store_bytes=2**31), tr.Store.local() as local, tr.Store.ray() as on_ray:
        sides = [Peer(), Ours(local), Ours(on_ray)]
        compare(sides, big[:100], 1, 2)  # to warm up
        print("| put + get, ms | TransferQueue | local | speed-up | Ray | speed-up |\n|" + " --- |" * 6)
        for name in names:
            theirs, *ours = compare(sides, *cases[name])
            cells = [f"{put:.2f} + {get:.2f} | {sum(theirs) / (put + get):.1f}x" for put, get in ours]
            print(f"| {name} | {theirs[0]:.2f} + {theirs[1]:.2f} | {' | '.join(cells)} |", flush=True)
        sides[0].close()


def stage(connection, name):
    """A worker of the pipeline. It tells the driver how many bytes it read and wrote."""
    given = pickle.loads(connection.recv_bytes())
    if name == "generate":
        batch = workloads.big().batch
        meta, moved = given.put(batch), batch.nbytes
    else:
        batch = given.store.get(given)
        new = tr.Batch({name: batch["logprobs"].with_values(batch["logprobs"].values * 2)}, ids=batch.ids)
        meta, moved = given.store.update(given, new), batch.nbytes + new.nbytes
    connection.send_bytes(pickle.dumps((meta, moved)))


def pipeline():
    import multiprocessing

    context, driver, workers = multiprocessing.get_context("spawn"), 0, 0
    with tr.Store.local() as store:
        value = store
        for name in ("generate", "reference", "advantages"):
            ours, theirs = context.Pipe()
            worker = context.Process(target=stage, args=(theirs, name))
            worker.start()
            ours.send_bytes(sent := pickle.dumps(value))
            value, moved = pickle.loads(received := ours.recv_bytes())
            driver, workers = driver + len(sent) + len(received), workers + moved
            worker.join()
    payload = workloads.big().payload
    print(
        f"Three stages: the driver moves {driver / 1e6:.2f} MB, which is {driver / workers:.2%} of the workers' "
        f"{workers / 1e6:.0f} MB and {driver / payload:.2%} of one batch."
    )


def claims():
    def claim(store):
        start = time.perf_counter()
        with store.claim("train", columns=["tokens"], rows=64):
            return time.perf_counter() - start

    with tr.Store.local() as few, tr.Store.local() as many:
        for store in [few] + [many] * 100:
            store.put(tr.Batch({"tokens": tr.Ragged.from_lengths(np.zeros(40_000, np.int64), [4] * 10_000)}))
        first, *rest = [(claim(few), claim(many)) for _ in range(150)]
    small, large = (1000 * statistics.median(column) for column in zip(*rest, strict=True))
    print(
        f"A claim of 64 rows: {small:.3f} ms among 10,000 rows, {large:.3f} ms among 1,000,000 "
        f"({large / small:.2f}x). A task's first claim builds its queue: {1000 * first[0]:.0f} and "
        f"{1000 * first[1]:.0f} ms."
    )


def memory():
    batch = workloads.big(prompts=8).batch
    with tr.Store.local() as store:
        store.declare(["train"])
        server = psutil.Process(store._link.child._process.pid)
        for step in range(1, 1001):
            meta = store.put(batch.with_ids(f"{step}/{row}" for row in range(len(batch))))
            store.drop(meta.take(range(8)))
            with store.claim("train", columns=["tokens"], rows=len(batch) - 8) as claimed:
                store.get(claimed)
            if step in (100, 500, 1000):
                ours, its = (process.memory_info().rss / 1e6 for process in (psutil.Process(), server))
                print(
                    f"Step {step}: the client has {ours:.1f} MB, and the store {its:.1f} MB, "
                    f"{server.num_fds()} descriptors and {store.stats()['held_bytes']} bytes of payloads."
                )


def start():
    begun = time.perf_counter()
    with tr.Store.local() as store:
        store.stats()
        print(f"The local store starts in {time.perf_counter() - begun:.2f} s.")


SPEEDS = ("big", "small", "sample")
PARTS = {"pipeline": pipeline, "claims": claims, "memory": memory, "start": start}

if __name__ == "__main__":
    # With more threads than cores, TransferQueue would log a warning in every call.
    os.environ["TQ_NUM_THREADS"] = str(min(8, psutil.cpu_count(logical=False)))
    asked = sys.argv[1:] or [*SPEEDS, *PARTS]
    if names := [name for name in asked if name in SPEEDS]:
        speed(names)
    for name in asked:
        if name not in SPEEDS:
            PARTS[name]()
