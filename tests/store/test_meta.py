import pickle

import numpy as np
import pytest
from store_rows import rows

import tailrace as tr


@pytest.fixture(scope="module")
def store():
    with tr.Store.local() as store:
        yield store


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.take([5, -1, 0]),
        lambda x: x.take(np.arange(20) % 3 == 0),
        lambda x: x.take([1, 1, 2]).take([2, 1, 1]).split([1, 2])[1],
        lambda x: x.split([0, 7, 13])[0],
        lambda x: x.select("tokens").with_info({"a": 2}, b=3),
        lambda x: x.with_info(b=2).drop_info("a"),
        lambda x: x.select("number").join(x.take(range(19, -1, -1)).select("tokens").with_info(c=1)),
        lambda x: type(x).concat([x.take([3, 3]), x.take([]).select(), x.take([0])]),
        lambda x: x.cut(tr.plan(rows(20)["tokens"].lengths, ranks=3, max_tokens=9))[2][1],
        lambda x: x.cut(tr.plan(rows(20)["tokens"].lengths, ranks=3, max_tokens=9), 1)[2],
    ],
)
def test_an_operation_means_what_it_does_on_a_batch(store, operation):
    batch = rows(20).with_info(a=1)
    meta, expected = pickle.loads(pickle.dumps(operation(store.put(batch)))), operation(batch)
    assert (meta.ids, meta.columns, meta.info) == (expected.ids, expected.columns, expected.info)
    assert meta.lengths("tokens").dtype == np.int64
    assert meta.lengths("tokens").tolist() == expected["tokens"].lengths.tolist()
    assert meta.store.get(meta).equals(expected)


def test_what_does_not_fit_together_is_refused(store):
    meta = store.put(rows(3))
    for call, text in [
        (lambda: meta.join(meta.take([0, 1])), "only the first has 'r2'"),
        (lambda: meta.join(store.put(rows(3, length=9))), "'tokens' differs"),
        (lambda: meta.join(store.put(rows(3), "eval")), "one store and partition"),
        (lambda: meta.with_info(a=1).join(meta.with_info(a=2)), "info"),
        (lambda: tr.BatchMeta.concat([meta, meta]), "unique"),
        (lambda: tr.BatchMeta.concat([]), "one or more"),
        (lambda: meta.lengths("number"), "not ragged"),
        (lambda: meta.cut(2), "what tailrace.plan returns"),
    ]:
        with pytest.raises(tr.InputError, match=text):
            call()
    with tr.Store.local() as other, pytest.raises(tr.InputError, match="these rows are in"):
        other.get(meta)


def test_it_is_small_and_cannot_be_edited(store):
    meta = store.put(rows(1000, length=1000))
    meta.lengths("tokens")[:] = 0
    assert meta.lengths("tokens").min() == 1000 and len(pickle.dumps(meta)) < 8000
