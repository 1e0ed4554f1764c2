"""What both stores do."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from store_rows import eventually, every_kind, rows, task

import tailrace as tr


def claimed(store, name="t", **options):
    with store.claim(name, **{"columns": ["tokens"], "timeout": 0, **options}) as meta:
        return list(meta.ids)


def drain(store, name, **options):
    found = []
    with pytest.raises(tr.ExhaustedError):
        while True:
            found.append(claimed(store, name, **options))
    return found


@pytest.mark.parametrize("sizes", [[4], [1, 3], [1, 1, 1, 1]])
def test_any_rows_and_columns_come_back_in_the_order_asked(store, sizes):
    batch = every_kind().with_info(step=3)
    meta = tr.BatchMeta.concat(store.put(part) for part in batch.split(sizes))
    for order in ([0, 1, 2, 3], [3, 0, 2], [1, 2], [1], [2, 2, 0], []):
        assert store.get(meta.take(order)).equals(batch.take(order))
    found = store.get(["é", "a"], ["text", "pairs"])
    assert found.columns == ["text", "pairs"] and found.info == {}
    assert found.with_info(step=3).equals(batch.take([3, 0]).select("text", "pairs"))


def test_a_batch_without_rows_keeps_its_types(store):
    batch = every_kind()[:0]
    batch = batch.rename({name: f"unseen {name}" for name in batch.columns})
    assert store.get(store.put(batch)).equals(batch)


def test_many_rows_of_many_puts_in_a_random_order(store):
    batch = rows(3000, length=50).with_columns(text=[f"n{n % 100}" for n in range(3000)])
    meta = tr.BatchMeta.concat(store.put(part) for part in batch.split([1000, 1, 1999]))
    order = np.random.default_rng(0).permutation(3000)[:2000]
    assert store.get(meta.take(order)).equals(batch.take(order))


def test_partitions_are_apart(store):
    store.put(rows(2)), store.put(rows(2, length=9), "eval")
    store.drop(["r0", "unknown"])
    assert store.get(["r0", "r1"], partition="eval").equals(rows(2, length=9))
    with pytest.raises(tr.InputError, match="'train' has no rows 'r0'"):
        store.get(["r1", "r0"])


def test_columns_are_added_and_replaced_by_id(store):
    meta = store.put(rows(3).with_info(a=1))
    new = rows(3, length=[5, 6, 7]).select("tokens").with_columns(score=["x", "y", "z"]).with_info(b=2)
    meta = store.update(meta, new.take([2, 0, 1]))
    assert meta.columns == ["tokens", "number", "score"] and meta.lengths("tokens").tolist() == [5, 6, 7]
    assert store.get(meta).equals(rows(3).drop("tokens").with_info(a=1).join(new))
    store.put(rows(1, 3))
    assert store.get(["r0", "r3"]).columns == ["tokens", "number"]
    with pytest.raises(tr.InputError, match=r"'r3' .* no column 'score'"):
        store.get(["r0", "r3"], ["score"])


def test_an_update_of_dropped_rows_changes_nothing(store):
    meta = store.put(rows(2))
    store.drop(["r1"])
    with pytest.raises(tr.InputError, match="'r1'"):
        store.update(meta, rows(2, length=9))
    assert store.stats()["rows"] == 1 and store.get(["r0"]).equals(rows(1))


def test_a_reader_never_sees_half_a_replacement(store):
    def version(number):
        return tr.Batch({name: torch.full((2, 10_000), number) for name in "ab"}, ids=["x", "y"])

    meta = store.put(version(0))
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(lambda: [store.put(version(number)) for number in range(60)])
        while not writer.done():
            found = store.get(meta)
            assert found.equals(version(int(found["a"][0, 0])))
        writer.result()


@pytest.mark.parametrize("length", [3, 10_000, 200_000])
def test_a_fetched_batch_is_its_readers_own(store, length):
    def make():
        return rows(4, length=length).with_columns(cell=[torch.ones(length // 9 + 1) for _ in range(4)])

    source = make()
    meta = store.put(source)
    source["tokens"].values.zero_()
    scribbled, kept = store.get(meta), store.get(meta)
    scribbled["tokens"].values.fill_(-1), scribbled["number"].fill_(-1), scribbled["cell"][0].fill_(-1)
    assert store.get(meta).equals(make())
    store.drop(meta)
    store.put(rows(4, 10, length=length))
    assert kept.equals(make())


def test_an_image_on_a_repeated_prompt_is_held_once(store):
    image = np.random.default_rng(0).bytes(10_000_000)
    batch = tr.Batch({"images": [[{"bytes": image}]]}).repeat(16)
    meta = store.put(batch)
    assert 10_000_000 < store.stats()["held_bytes"] < 10_010_000
    found = store.get(meta)
    assert found.equals(batch) and found.nbytes < 10_010_000


def test_bad_input_is_named_and_stores_nothing(store):
    meta = store.put(rows(1))
    for call, text in [
        (lambda: store.put(rows(2).with_columns(odd=[1, object()])), "column 'odd'"),
        (lambda: store.put({"a": 1}), "must be a Batch"),
        (lambda: store.put(rows(1), 3), "partition"),
        (lambda: store.put(rows(1), "\ud800"), "Unicode"),
        (lambda: store.put(rows(1), timeout=-1), "timeout"),
        (lambda: store.get(meta, "tokens"), "list of names"),
        (lambda: claimed(store, tokens=9, by=["tokens", "tokens"]), "none twice"),
        (lambda: store.get(meta, partition="eval"), "partition 'train'"),
        (lambda: store.update(meta, rows(2)), "same ids.* only one of them has 'r1'"),
        (lambda: store.update(meta, tr.Batch({"score": [1]})), "ids=meta.ids"),
        (lambda: store.update(meta.take([0, 0]), rows(1).take([0, 0])), "copies"),
        (lambda: claimed(store), "needs rows"),
        (lambda: claimed(store, rows=0), "rows must"),
        (lambda: claimed(store, groups=1), "group_size"),
        (lambda: claimed(store, tokens=5, by="number"), "ragged"),
        (lambda: store.dataset("t", columns=["tokens"], rows=1, rank=2, ranks=2), "ranks"),
    ]:
        with pytest.raises(tr.InputError, match=text):
            call()
    assert store.stats()["rows"] == 1


def test_a_claim_waits_for_columns_and_says_so(store):
    store.put(rows(3))
    with pytest.raises(tr.DeadlineError, match=r"2 rows .*'score'.* 0 rows are ready, 3 lack a column"):
        claimed(store, columns=["score"], rows=2, timeout=0.05)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(claimed, store, columns=["score"], rows=2, timeout=30)
        for id in ("r2", "r0"):
            store.put(tr.Batch({"score": [1]}, ids=[id]))
        assert waiting.result() == ["r2", "r0"]


def test_claims_by_tokens(store):
    store.put(rows(6, length=[4, 4, 3, 20, 1, 2]))
    assert [claimed(store, tokens=10) for _ in range(3)] == [["r0", "r1"], ["r2"], ["r3"]]
    with pytest.raises(tr.DeadlineError):
        claimed(store, tokens=10)
    store.seal()
    assert drain(store, "t", tokens=10) == [["r4", "r5"]]
    assert [len(ids) for ids in drain(store, "u", tokens=100, rows=4)] == [4, 2]


@pytest.mark.parametrize("column", [torch.tensor, list, lambda keys: [f"g{key}" for key in keys]])
def test_claims_by_whole_groups(store, column):
    store.put(rows(5).with_columns(group=column([0, 1, 2, 1, 3])))
    with pytest.raises(tr.DeadlineError, match="2 groups of 2"):
        claimed(store, groups=2, group_size=2)
    store.put(rows(2, 5).with_columns(group=column([0, 3])))
    store.seal()
    assert drain(store, "t", groups=2, group_size=2) == [["r1", "r3", "r0", "r5"], ["r4", "r6"]]
    assert list(task(store, "t")["failed"]) == ["r2"]


def test_an_exception_gives_rows_back_until_they_fail(store):
    store.put(rows(2))
    store.seal()
    for error in (KeyboardInterrupt(), ValueError("one"), ValueError("two")):
        with pytest.raises(type(error)), store.claim("t", columns=["tokens"], rows=1, timeout=0) as meta:
            assert meta.ids == ["r0"]
            raise error
    assert task(store, "t")["failed"] == {"r0": "ValueError: two"}
    with store.claim("t", columns=["tokens"], rows=2) as meta:
        store.update(meta, tr.Batch({"score": [1]}, ids=meta.ids))
    assert drain(store, "next", columns=["score"], rows=5) == [["r1"]]
    assert "task 't' failed" in task(store, "next")["failed"]["r0"]


def test_a_row_that_failed_for_a_column_is_delivered_once_it_has_it(store):
    meta = store.put(rows(1))
    store.seal()
    for _ in range(2):
        with pytest.raises(ValueError), store.claim("audit", columns=["tokens"], rows=1, timeout=0):
            raise ValueError
    assert drain(store, "train", columns=["score"], rows=1) == []
    store.update(meta, tr.Batch({"other": [1]}, ids=meta.ids))
    assert list(task(store, "train")["failed"]) == ["r0"]
    store.update(meta, tr.Batch({"score": [1]}, ids=meta.ids))
    assert drain(store, "train", columns=["score"], rows=1) == [["r0"]]
    assert (task(store, "train")["failed"], list(task(store, "audit")["failed"])) == ({}, ["r0"])


def test_a_sealed_partition_takes_columns_but_no_rows(store):
    store.put(rows(1))
    store.seal()
    store.put(rows(1, length=2))
    with pytest.raises(tr.InputError, match="sealed"):
        store.put(rows(2))
    store.clear("train")
    assert len(store.put(rows(2))) == 2


def test_a_full_store_takes_the_column_that_frees_it(store):
    store.declare(["train"])
    meta = store.put(rows(4, length=1_200_000))
    more = rows(1, 4, length=1_200_000)
    with pytest.raises(tr.InputError, match="never fit"):
        store.put(rows(1, 9, length=5_000_001))
    with pytest.raises(tr.DeadlineError, match="room for 9,600,008 bytes"):
        store.put(more, timeout=0.05)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(store.put, more, timeout=30)
        store.update(meta, tr.Batch({"score": torch.ones(4, 500_000)}, ids=meta.ids))
        assert store.stats()["bytes"] > 40_000_000 and not waiting.done()
        claimed(store, "train", columns=["score"], rows=2)
        assert store.get(waiting.result()).equals(more)


def test_rows_left_behind_do_not_keep_their_whole_put(store):
    for step in range(30):
        meta = store.put(rows(100, 100 * step, length=5000).with_columns(text=["x"] * 100))
        store.drop(meta.take(range(1, 100)))
    stats = store.stats()
    assert stats["held_bytes"] < 2 * stats["bytes"] + 50_000_000  # of 120 MB that were put
    left = store.get([f"r{100 * step}" for step in range(30)])
    assert left.drop("text").equals(rows(3000, length=5000)[::100]) and left["text"] == ["x"] * 30


def test_eight_writers_and_each_task_sees_each_row_once(store):
    def write(writer):
        for start in range(writer * 30, writer * 30 + 30, 5):
            meta = store.put(rows(5, start))
            store.update(meta, tr.Batch({"score": [writer] * 5}, ids=meta.ids))

    store.declare(["a", "b"])
    with ThreadPoolExecutor(12) as pool:
        readers = [pool.submit(drain, store, name, columns=["score"], rows=7, timeout=30) for name in "aabb"]
        list(pool.map(write, range(8)))
        store.seal()
        for pair in (readers[:2], readers[2:]):
            seen = [id for reader in pair for ids in reader.result() for id in ids]
            assert sorted(seen) == sorted(rows(240).ids)
    assert store.stats()["rows"] == 0


def test_asyncio_and_a_cancelled_claim(store):
    async def take(count):
        async with store.claim("t", columns=["tokens"], rows=count) as meta:
            return await asyncio.to_thread(store.get, meta)

    async def main():
        cancelled = asyncio.create_task(take(1))
        await asyncio.sleep(0.05)
        cancelled.cancel()
        waiting = asyncio.create_task(take(3))
        await asyncio.sleep(0.05)
        await asyncio.to_thread(store.put, rows(3))
        return await asyncio.wait_for(waiting, 30)

    assert sorted(asyncio.run(main()).ids) == ["r0", "r1", "r2"]
    assert task(store, "t")["acknowledged"] == 3


def test_ranks_get_balanced_steps_of_the_same_claims(store):
    store.put(rows(101))
    store.seal()
    options = {"columns": ["tokens", "number"], "rows": 50, "max_tokens": 24, "ranks": 3, "timeout": 30}
    ranks = [list(store.dataset("t", rank=rank, **options)) for rank in range(3)]
    for steps in zip(*ranks, strict=True):
        loads = [int(step["tokens"].lengths.sum()) for step in steps]
        assert max(loads) <= 24 and max(loads) - min(loads) <= 3
        assert steps[0].info == steps[1].info == steps[2].info
    assert sorted(n for steps in ranks for step in steps for n in step["number"].tolist()) == list(range(101))
    assert task(store, "t")["acknowledged"] == 101


def test_a_datasets_wrong_options_cost_its_rows_nothing(store):
    store.put(rows(3, length=[2, 9, 3]))
    store.seal()
    mistakes = {"'number' is not ragged": {"by": "number"}, "row 'r1' has 9 tokens": {"max_tokens": 8}}
    for text, options in [*mistakes.items()] * 2:
        with pytest.raises(tr.InputError, match=text):
            list(store.dataset("t", columns=["tokens"], rows=3, **options))
    assert [len(step) for step in store.dataset("t", columns=["tokens"], rows=3)] == [3]


def test_when_a_rank_stops_all_start_again_in_step(store):
    store.put(rows(8))
    store.seal()
    first, second = (store.dataset("t", columns=["tokens"], rows=4, rank=rank, ranks=2) for rank in (0, 1))
    ahead, behind = iter(first), iter(second)
    next(ahead), next(ahead), next(behind)
    behind.close()
    with pytest.raises(tr.StoreError, match="another rank"):
        next(ahead)
    assert sorted(id for rank in (first, second) for step in rank for id in step.ids) == list(rows(8).ids)


def test_a_checkpoint_resumes_each_task(store, backend, tmp_path):
    store.put(every_kind(), "eval"), store.put(rows(5).with_columns(group=[0, 0, 1, 1, 2]))
    store.put(tr.Batch({"score": [1, 2]}, ids=["r4", "r1"]))
    store.declare(["t", "u"]), store.seal()
    claimed(store, rows=2)
    with store.claim("t", columns=["tokens"], rows=1):
        store.save(tmp_path / "store")
    with tr.Store.load(tmp_path / "store", backend=backend) as loaded:
        assert loaded.get(every_kind().ids, partition="eval").equals(every_kind())
        assert loaded.get(["r1", "r4"])["score"] == [2, 1] and loaded.stats()["max_bytes"] == 40_000_000
        assert drain(loaded, "t", rows=9) == [["r2", "r3", "r4"]]
        assert drain(loaded, "u", groups=9, group_size=2) == [["r0", "r1", "r2", "r3"]]
        assert loaded.stats()["partitions"]["train"]["rows"] == 1


def test_closing_ends_waits_and_only_the_owner_closes(backend):
    with getattr(tr.Store, backend)() as store, ThreadPoolExecutor() as pool:
        with pickle.loads(pickle.dumps(store)) as copy:
            meta = copy.put(rows(1))
        waiting = pool.submit(claimed, store, rows=2, timeout=30)
        eventually(lambda: store.stats()["partitions"]["train"]["tasks"])
        store.close()
        for call in (waiting.result, lambda: copy.get(meta), lambda: store.put(rows(1))):
            with pytest.raises(tr.StoreError, match="closed"):
                call()
