"""Workers written for verl, on its own `register` and `RayWorkerGroup`."""

import asyncio
import sys

import cloudpickle
import loopback
import pytest
import torch
from interop_batches import ragged, rollout

import tailrace as tr
from tailrace.interop.verl import (
    dataproto_to_meta,
    dispatch_mode,
    meta_to_dataproto,
    through_store,
    to_dataproto,
)

ray_cluster = loopback.ray_cluster


def compute_values(self, data):
    """As verl's critics do it: no ids come back, and the padding holds rubbish."""
    from verl import DataProto

    width = data.batch["responses"].size(1)
    values = data.batch["input_ids"].cumsum(dim=1)[:, -width - 1 : -1] * data.meta_info.get("scale", 1) + 0.5
    return DataProto.from_dict(tensors={"values": values}, meta_info={"metrics": {"rows": len(data)}})


def values_of(batch):
    """The same, without padding."""
    whole = zip(batch["prompt_ids"].tolist(), batch["response_ids"].tolist(), strict=True)
    scale = batch.info.get("scale", 1)
    return [
        [(sum(before) + sum(after[:at])) * scale + 0.5 for at in range(len(after))] for before, after in whole
    ]


def five():
    return rollout(prompts=(2, 2, 3, 1, 4), responses=(3, 1, 2, 9, 4)).with_info(scale=2)


@pytest.fixture(scope="module")
def store(verl):
    with tr.Store.local() as store:
        yield store


@pytest.mark.parametrize("order", [None, [3, 0, 4, 1, 2]])
def test_a_result_loses_the_padding_of_its_input(store, order):
    @through_store(columns=["prompt_ids", "response_ids"])
    async def critic(data):
        if order:
            data.reorder(torch.tensor(order))
            return data.union(compute_values(None, data)).select(batch_keys=["values"])
        return compute_values(None, data.pop(batch_keys=list(data.batch.keys()), meta_info_keys=["scale"]))

    meta = asyncio.run(critic(data=store.put(batch := five())))
    assert meta.columns == [*batch.columns, "values"] and meta.info["metrics"] == {"rows": 5}
    assert store.get(meta)["values"].tolist() == values_of(batch)


def test_the_whole_input_comes_back_with_a_column_edited(store):
    @through_store(pad_token_id=7)
    def mask(data):
        data.batch["response_mask"][:, 0] = 0
        return data

    after = store.get(mask(store.put(batch := five())))
    assert after.columns == batch.columns and after["response_mask"].dtype == torch.bool
    assert [row[0] for row in after["response_mask"].tolist()] == [False] * 5
    assert after["response_ids"].equals(batch["response_ids"])


def test_a_column_that_comes_back_unchanged_does_not_undo_anothers_write(store):
    meta = store.put(tr.Batch({"theirs": torch.zeros(3)}))

    @through_store
    def slow(data):
        store.update(meta, tr.Batch({"theirs": torch.ones(3)}, ids=meta.ids))
        return data

    assert store.get(slow(meta))["theirs"].tolist() == [1, 1, 1]


def test_columns_with_other_names_than_a_rollouts(store, verl):
    @through_store
    def double(data):
        return verl.DataProto.from_dict(tensors={"twice": data.batch["tokens"] * 2})

    meta = double(store.put(tr.Batch({"tokens": ragged([1, 3])})))
    assert store.get(meta)["twice"].tolist() == [[2], [4, 6, 8]]


def test_other_rows_are_refused(store):
    with pytest.raises(tr.InputError, match="must have the 5 rows of the input, but has 10"):
        through_store(lambda data: data.repeat(2))(store.put(five()))


def test_the_conversions_by_themselves(store):
    meta = store.put(batch := five())
    proto = meta_to_dataproto(meta, columns=["prompt_ids", "response_ids"], response_length=12)
    assert proto.batch["responses"].shape == (5, 12) and "rollout_log_probs" not in proto.batch
    meta = dataproto_to_meta(proto.union(compute_values(None, proto)), meta)
    assert store.get(meta)["values"].tolist() == values_of(batch)
    assert through_store(store=False)(lambda data: data)(meta).batch["values"].shape == (5, 9)


@pytest.fixture(scope="module")
def ray_store(verl, ray_cluster):
    with tr.Store.ray() as store:
        yield store


@pytest.fixture(scope="module")
def group(verl, td, ray_cluster):
    import ray
    from verl.single_controller.base import Worker
    from verl.single_controller.base.decorator import Dispatch, register
    from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

    class Critic(Worker):
        def __init__(self):
            super().__init__()
            self._register_dispatch_collect_info("peers", dp_rank=0, is_collect=self.rank == 1)

        original = register(dispatch_mode=Dispatch.DP_COMPUTE_PROTO)(compute_values)
        balanced = register(dispatch_mode=dispatch_mode("balanced"))(through_store(compute_values))
        later = register(dispatch_mode=dispatch_mode(), blocking=False)(through_store(compute_values))
        unstored = register(dispatch_mode=dispatch_mode("balanced"))(
            through_store(compute_values, store=False)
        )

        @register(dispatch_mode=dispatch_mode(mesh_name="peers"))
        @through_store(container="TensorDict", columns="response_ids")
        def shift(self, data, *, by):
            self.rows = len(data)
            return td.TensorDict({"shifted": data["response_ids"] + by + self.rank}, batch_size=[len(data)])

        @register(dispatch_mode=dispatch_mode())
        @through_store
        def update(self, data):
            return verl.DataProto(meta_info={"metrics": {"rows": len(data), "before": self.rows}})

    for pickler in (cloudpickle, ray.cloudpickle):
        pickler.register_pickle_by_value(sys.modules[__name__])
    pool = RayResourcePool([2], use_gpu=False, max_colocate_count=1)
    group = RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(Critic)), device_name="cpu", bin_pack=False)
    yield group
    for placement in pool.pgs:
        ray.util.remove_placement_group(placement)


@pytest.mark.parametrize("rows", [5, 1])
def test_an_unchanged_body_takes_a_batchmeta(group, ray_store, rows):
    batch = five()[:rows]
    meta = group.balanced(ray_store.put(batch))
    assert meta.ids == batch.ids and meta.columns == [*batch.columns, "values"]
    assert ray_store.get(meta)["values"].tolist() == values_of(batch)
    assert meta.info["scale"] == 2 and sum(meta.info["metrics"]["rows"]) == rows


def test_a_dataproto_is_dispatched_as_verl_does(group):
    proto = to_dataproto(five()[:4])
    assert torch.equal(group.balanced(proto).batch["values"], group.original(proto).batch["values"])


def test_calls_that_do_not_block_or_do_not_store(group, ray_store):
    meta = ray_store.put(batch := five())
    padded = group.unstored(meta).batch["values"].tolist()
    assert [[value for value in row if value] for row in padded] == values_of(batch)
    assert ray_store.get(group.later(group.later(meta)).get())["values"].tolist() == values_of(batch)


def test_of_tensor_parallel_peers_the_collected_one_stores(group, ray_store):
    meta = group.shift(ray_store.put(batch := five()), by=100)
    assert ray_store.get(meta)["shifted"].values.tolist() == (batch["response_ids"].values + 101).tolist()
    assert group.update(meta).meta_info["metrics"] == {"rows": [3, 2], "before": [5, 5]}
