"""The local store's processes, memory and socket."""

import gc
import multiprocessing
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from store_rows import eventually, rows, task

import tailrace as tr
from tailrace.store import link, wire
from tailrace.store import messages as m


@pytest.fixture
def store():
    with tr.Store.local(attempts=2) as store:
        yield store


def server(store):
    return psutil.Process(store._link.child._process.pid)


def files(process):
    return [
        path for path in Path(f"/proc/{process.pid}/fd").iterdir() if path.is_file() and int(path.name) > 2
    ]


def connect(store):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"\0{store._link.name}")
    return connection


def test_the_server_loads_no_torch(store):
    assert not any("libtorch" in mapping.path for mapping in server(store).memory_maps())


def test_a_killed_claimant_gives_rows_back_though_its_fork_lives(store, fork):
    def hold(release):
        with store.claim("t", columns=["tokens"], rows=2):
            if not os.fork():
                release.poll(30)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)

    store.put(rows(2))
    release, released = multiprocessing.Pipe()
    for _ in range(2):
        fork(hold, release)
    eventually(lambda: store.stats()["partitions"]["train"]["tasks"] and task(store, "t")["failed"])
    released.send(None)
    assert task(store, "t")["failed"] == {"r0": "its claimant died", "r1": "its claimant died"}


def test_a_claimant_killed_while_it_waits_costs_no_attempt(fork):
    with tr.Store.local(attempts=1) as store:
        waiter = fork(store.claim("t", columns=["tokens"], rows=1).__enter__)
        eventually(lambda: store.stats()["partitions"])
        waiter.kill(), waiter.join()
        store.put(rows(1))
        with store.claim("t", columns=["tokens"], rows=1, timeout=5) as meta:
            assert meta.ids == ["r0"]


def test_killed_writers_leave_only_whole_puts(store, fork):
    def write(writer):
        for step in range(10_000):
            store.put(rows(10, 10 * step, length=20_000 if writer % 2 else 1000), str(writer))

    for writer in range(8):
        process = fork(write, writer)
        eventually(lambda name=str(writer): name in store.stats()["partitions"])
        time.sleep(0.0013 * writer)
        process.kill(), process.join()
    eventually(lambda: server(store).num_threads() <= 3 + len(os.sched_getaffinity(0)))
    for name, partition in store.stats()["partitions"].items():
        expected = rows(partition["rows"], length=20_000 if int(name) % 2 else 1000)
        assert partition["rows"] % 10 == 0 and store.get(expected.ids, partition=name).equals(expected)
        store.clear(name)
    assert store.stats()["held_bytes"] == 0
    eventually(lambda: not files(server(store)))


def test_a_killed_store_is_an_error_and_fetched_rows_stay(store):
    fetched = store.get(meta := store.put(rows(4, length=100_000)))
    server(store).kill()
    with pytest.raises(tr.StoreError, match="signal 9"):
        store.get(meta)
    assert fetched.equals(rows(4, length=100_000))


def test_a_stopped_store_passes_the_deadline(store, monkeypatch):
    monkeypatch.setattr(link, "GRACE", 0.05)
    server(store).suspend()
    eventually(lambda: server(store).status() == psutil.STATUS_STOPPED)
    with pytest.raises(tr.DeadlineError, match="to answer"):
        store.put(rows(1), timeout=0)


@pytest.mark.slow
def test_few_descriptors_and_then_a_killed_owner(tmp_path):
    code = """
import resource, sys, torch, tailrace as tr
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
store = tr.Store.local()
metas = [store.put(tr.Batch({"x": torch.full((1, 20_000), n)})) for n in range(200)]
kept = [store.get(meta) for meta in metas]
assert store.get(tr.BatchMeta.concat(metas)).equals(tr.Batch.concat(kept))
assert [int(batch["x"][0, -1]) for batch in kept] == list(range(200))
print(store._link.child._process.pid, flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", code], env=os.environ | {"TMPDIR": tmp_path}, **pipes
    ) as owner:
        child = psutil.Process(int(owner.stdout.readline()))
        assert files(child) and all("memfd:" in str(path.readlink()) for path in files(child))
        owner.kill()
    eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert not list(tmp_path.iterdir())


def test_a_put_without_shared_memory_says_so(store, fork):
    def put():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        with pytest.raises(tr.StoreError, match="no shared memory"):
            store.put(rows(1, length=100_000))
        store.put(rows(1, 1))

    (process := fork(put)).join()
    assert process.exitcode == 0 and store.stats()["rows"] == 1


def test_a_large_payload_is_mapped_for_as_long_as_a_view_of_it_lives(store):
    def mapped():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("memfd:tailrace")

    batch, before = rows(2, length=300_000), mapped()
    meta = store.put(batch)
    view = store.get(meta)["tokens"].values[-5:]
    store.drop(meta)
    assert mapped() == before + 1 and view.equal(batch["tokens"].values[-5:])
    del view
    assert mapped() == before


def test_a_thousand_steps_leave_nothing(store):
    store.declare(["t"])
    for step in range(1000):
        meta = store.put(rows(4, 4 * step, length=5000))
        store.drop(meta.take([0, 1]))
        with store.claim("t", columns=["tokens"], rows=2):
            pass
    assert store.stats()["bytes"] == store.stats()["held_bytes"] == 0 and not files(server(store))


def test_unpickled_metas_share_connections(store):
    data = pickle.dumps(store.put(rows(1)))
    before = psutil.Process().num_fds()
    metas = [pickle.loads(data) for _ in range(500)]
    assert all(len(meta.store.get(meta)) for meta in metas) and psutil.Process().num_fds() <= before


def test_forked_loader_workers_keep_ranks_in_step(store):
    store.put(rows(45))
    store.seal()
    datasets = [
        store.dataset("t", columns=["tokens"], rows=10, max_tokens=9, rank=r, ranks=2) for r in (0, 1)
    ]
    ranks = [torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2) for dataset in datasets]
    steps = list(zip(*ranks, strict=True))
    assert all(one.info == other.info for one, other in steps)
    assert sorted(id for step in steps for part in step for id in part.ids) == sorted(rows(45).ids)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_malformed_and_oversized_messages_are_refused(store, tmp_path):
    trap = pickle.dumps(Trap(str(tmp_path / "unpickled")))
    for data, text in [
        (trap, "starts with"),
        (wire.PREFIX.pack(wire.MAGIC, len(trap), 0) + trap, "malformed"),
        (wire.PREFIX.pack(wire.MAGIC, 2**60, 0), "too large"),
        (wire.PREFIX.pack(wire.MAGIC, 0, 1) + (2**40).to_bytes(8, "little"), "out of range"),
    ]:
        with connect(store) as connection:
            connection.sendall(data)
            assert text in m.reply(wire.receive(connection, id, request=False)[0]).text
    with connect(store) as stalled:
        stalled.sendall(wire.PREFIX.pack(wire.MAGIC, 100, 0))
        assert store.get(store.put(rows(2))).equals(rows(2))
    assert not list(tmp_path.iterdir())


def test_a_peer_must_be_of_the_same_user(store, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(tr.StoreError):
        store.stats()
