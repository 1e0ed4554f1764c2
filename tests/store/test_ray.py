"""The Ray store, as processes and nodes come and go."""

import os
import signal

import pytest
from store_rows import eventually, rows, task

import tailrace as tr


@pytest.fixture(scope="module")
def ray(ray_cluster):
    import ray

    return ray


@pytest.fixture(scope="module")
def store(ray):
    with tr.Store.ray() as store:
        yield store


def worker(ray, **options):
    """An actor that runs what it is given, and its process id."""

    class Worker:
        def run(self, function):
            return function(self)

    actor = ray.remote(Worker).options(**options).remote()
    return actor.run.remote, ray.get(actor.run.remote(lambda _: os.getpid())), actor


def test_a_killed_worker_leaves_its_rows_and_gives_its_claim_back(ray, store):
    def work(self):
        metas = [store.put(rows(2, length=100_000)), store.put(rows(1, 2))]
        self.claim = store.claim("t", columns=["tokens"], rows=3)
        self.claim.__enter__()
        return metas

    def write(_):
        for step in range(10_000):
            store.put(rows(10, 10 * step, length=2000), "endless")

    run, pid, _actor = worker(ray)
    large, small = ray.get(run(work))
    run(write)
    eventually(lambda: "endless" in store.stats()["partitions"])
    assert task(store, "t")["claimed"] == 3
    os.kill(pid, signal.SIGKILL)
    with store.claim("t", columns=["tokens"], rows=3, timeout=30) as meta:
        assert meta.ids == ["r0", "r1", "r2"]
    assert store.get(large).equals(rows(2, length=100_000)) and store.get(small).equals(rows(1, 2))
    whole = rows(store.stats()["partitions"]["endless"]["rows"], length=2000)
    assert len(whole) % 10 == 0 and store.get(whole.ids, partition="endless").equals(whole)


def test_two_nodes_and_the_loss_of_one(ray, ray_cluster, store):
    node = ray_cluster.add_node(num_cpus=1, resources={"far": 1}, object_store_memory=100 * 2**20)
    try:
        run, _, _actor = worker(ray, resources={"far": 1})
        assert ray.get(run(lambda _: ray.get_runtime_context().get_node_id())) == node.node_id
        near = store.put(rows(2, length=100_000), "two")
        assert ray.get(run(lambda _: store.get(near).equals(rows(2, length=100_000))))
        far = ray.get(run(lambda _: [store.put(rows(1, n, length=10 ** (n % 2 * 5)), "two") for n in (2, 3)]))
        assert store.get(far[0]).equals(rows(1, 2, length=1))
        assert store.get(far[1]).equals(rows(1, 3, length=100_000))
    finally:
        ray_cluster.remove_node(node)
    with pytest.raises(tr.StoreError, match="'r2', 'r3' of partition 'two' were lost") as error:
        store.get(tr.BatchMeta.concat([near, *far]))
    store.drop(error.value.lost, partition="two")
    assert store.stats()["partitions"]["two"]["rows"] == 2 and store.get(near).equals(rows(2, length=100_000))


def test_keepers_free_what_is_dropped_or_refused(ray, store):
    def kept():
        return ray.get(store._link.keeper().__ray_call__.remote(lambda keeper: len(keeper._kept)))

    for name in store.stats()["partitions"]:
        store.clear(name)
    meta = store.put(rows(2, length=100_000))
    eventually(lambda: kept() == 1)
    store.drop(meta)
    with pytest.raises(tr.InputError):
        store.update(meta, rows(2))
    eventually(lambda: kept() == 0)


def test_a_killed_keeper_loses_its_rows_and_a_killed_ledger_is_an_error(ray):
    def kill(actor):
        os.kill(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)

    with tr.Store.ray() as store:
        meta = store.put(rows(1))
        kill(store._link.keeper())
        with pytest.raises(tr.StoreError, match=r"'r0' .* lost"):
            store.get(meta)
        assert store.get(store.put(rows(1))).equals(rows(1))
        kill(store._link.ledger)
        with pytest.raises(tr.StoreError, match="died"):
            store.stats()
