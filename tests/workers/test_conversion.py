import asyncio
import inspect

import pytest
import torch

import tailrace as tr


@pytest.fixture(scope="module")
def backend():
    return "local"


@pytest.fixture
def meta(store):
    tokens = tr.Ragged.from_list([[1, 2], [3], [4, 5, 6]])
    return store.put(tr.Batch({"tokens": tokens, "x": torch.arange(3)}, info={"step": 1}))


def test_the_columns_asked_for_arrive_and_info_travels_both_ways(store, meta):
    @tr.through_store(columns="x")
    def scale(by, *, batch):
        assert batch.columns == ["x"] and batch.info == {"step": 1}
        return tr.Batch({"y": batch["x"] * by}, info={"by": by})

    result = scale(2, batch=meta)
    assert result.ids == meta.ids and result.info == {"step": 1, "by": 2}
    assert result.columns == ["tokens", "x", "y"] and store.get(result)["y"].tolist() == [0, 2, 4]


def test_an_async_function(store, meta):
    @tr.through_store
    async def negate(batch):
        await asyncio.sleep(0)
        return batch.with_columns(y=-batch["x"])

    assert inspect.iscoroutinefunction(negate) and negate.__name__ == "negate"
    assert store.get(asyncio.run(negate(meta)))["y"].tolist() == [0, -1, -2]


def test_what_passes_straight_through(store, meta):
    batch, same = store.get(meta), tr.through_store(lambda value: value)
    assert same(batch) is batch
    assert tr.through_store(lambda batch: {"rows": len(batch)})(meta) == {"rows": 3}
    doubled = tr.through_store(store=False)(lambda batch: batch.with_columns(x=batch["x"] * 2))(meta)
    assert doubled["x"].tolist() == [0, 2, 4] and store.get(meta).equals(batch)


def test_only_new_and_changed_columns_are_written(store, meta, monkeypatch):
    written, update = [], type(store).update
    monkeypatch.setattr(type(store), "update", lambda *args: written.extend(args[2].columns) or update(*args))

    @tr.through_store
    def edit(batch):
        batch["x"].add_(10)
        return batch.with_columns(y=["a", "b", "c"])

    assert store.get(edit(meta))["x"].tolist() == [10, 11, 12] and written == ["x", "y"]


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_column_that_comes_back_unchanged_does_not_undo_anothers_write(store, size):
    meta = store.put(tr.Batch({"theirs": torch.zeros(3, size), "ours": torch.zeros(3, size)}))

    @tr.through_store
    def slow(batch):
        store.update(meta, tr.Batch({"theirs": torch.ones(3, size)}, ids=meta.ids))
        batch["ours"].numpy()[:] = 2
        return batch

    found = store.get(slow(meta))
    assert (found["theirs"] == 1).all() and (found["ours"] == 2).all()


def test_a_column_that_was_not_fetched_is_replaced(store, meta):
    result = tr.through_store(columns="tokens")(lambda batch: batch.with_columns(x=batch["tokens"].lengths))(
        meta
    )
    assert store.get(result)["x"].tolist() == [2, 1, 3]


def test_rows_in_another_order_meet_by_id(store, meta):
    result = tr.through_store(lambda batch: batch.with_columns(y=batch["x"]).take([2, 0, 1]))(meta)
    assert result.ids == meta.ids and store.get(result)["y"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: batch[:2], "has 2: it lacks"),
        (lambda batch: batch.repeat(2), "adds '.*#0'"),
        (lambda batch: batch.take([0, 0, 1]), "has 3: it lacks"),
        (lambda batch: batch.with_ids(["a", "b", "c"]), "adds 'a', 'b', 'c'"),
        (lambda batch: tr.Batch({"y": [1, 2]}), "must have the 3 rows of the input, but has 2"),
        (lambda batch: tr.Batch.concat([batch[1:], batch[:1].with_ids(tr.Batch({"y": [0]}).ids)]), "lacks"),
    ],
)
def test_other_rows_are_refused_and_nothing_is_stored(store, meta, change, message):
    before = store.get(meta)
    with pytest.raises(tr.InputError, match=message):
        tr.through_store(lambda batch: change(batch.with_columns(x=-batch["x"])))(meta)
    assert store.get(meta).equals(before)


def test_each_of_several_arguments_gets_the_columns_it_has(store, meta):
    other = store.put(tr.Batch({"w": torch.ones(2), "unread": [1, 2]}), partition="eval")

    @tr.through_store(columns=["x", "w"])
    def weigh(first, second):
        assert (first.columns, second.columns) == (["x"], ["w"])
        return second.with_columns(w=second["w"] * first["x"].sum())

    result = weigh(meta, second=other)
    assert result.ids == other.ids and store.get(result)["w"].tolist() == [3, 3]


def test_bad_options(meta):
    with pytest.raises((KeyError, tr.InputError), match="missing"):
        tr.through_store(columns="missing")(len)(meta)
    with pytest.raises(tr.InputError, match="columns must be"):
        tr.through_store(columns=[1])
    with pytest.raises(tr.InputError, match="options go by keyword"):
        tr.register("even")
    with pytest.raises(tr.InputError, match="not 'evenly'"):
        tr.register(dispatch="evenly")
    with pytest.raises(tr.InputError, match="needs dispatch='balanced'"):
        tr.register(dispatch="even", by="tokens")
