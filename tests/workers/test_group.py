"""One group of four ranks in two shards, on each backend."""

import asyncio
import os
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import tailrace as tr
from tailrace.workers import conversion


class Worker:
    def __init__(self, base, *, scale):
        self.base, self.scale, self.rank, self.seen = base, scale, dist.get_rank(), None

    @tr.register
    def apply(self, function, *args):
        return function(self, *args)

    @tr.register(dispatch="first")
    def first(self, function, *args):
        return function(self, *args)

    @tr.register(dispatch="even")
    def even(self, function, batch, **more):
        self.seen = batch
        return function(self, batch, **more)

    @tr.register(dispatch="balanced", by="tokens", columns=["tokens"])
    def balanced(self, batch):
        self.seen = batch
        dist.barrier()  # so a rank without rows must be called too
        sums = [sum(row) for row in batch["tokens"].tolist()]
        return tr.Batch({"sum": torch.tensor(sums), "rank": [self.rank] * len(batch)}, info={"done": True})

    @tr.register(dispatch="balanced", by=["prompt_ids", "tokens"], together="group")
    def groups(self, batch):
        return {"groups": "".join(batch["group"])}

    @tr.register(dispatch="even", store=False)
    async def peek(self, batch):
        await asyncio.sleep(0)
        return tr.Batch({"x": -batch["x"]})

    def private(self):
        pass


@pytest.fixture(scope="module")
def group(backend):
    with tr.WorkerGroup(
        Worker, 4, backend=backend, ranks_per_shard=2, args=[7], kwargs={"scale": 2}
    ) as group:
        yield group


def rows(lengths):
    tokens = tr.Ragged.from_lengths(torch.arange(sum(lengths)), lengths)
    return tr.Batch({"tokens": tokens, "x": torch.arange(len(lengths))}, info={"step": 3})


def seen(group):
    return group.apply(lambda self: self.seen)


def test_all_ranks_share_a_process_group(group):
    def total(self):
        dist.all_reduce(value := torch.tensor(self.rank * self.scale))
        return self.base + value.item(), os.environ["RANK"], os.environ["WORLD_SIZE"]

    assert group.apply(total) == [(19, str(rank), "4") for rank in range(4)]
    assert group.size == 4 and "balanced" in dir(group)


def test_first_calls_rank_0_alone(group):
    assert group.first(lambda self: vars(self).setdefault("called", self.rank + 10)) == 10
    assert group.apply(lambda self: hasattr(self, "called")) == [True, False, False, False]


@pytest.mark.parametrize("in_store", [False, True])
@pytest.mark.parametrize("lengths", [[1, 9, 2, 3, 0, 4, 1], [5], []])
def test_balanced_results_come_in_the_callers_order(group, store, lengths, in_store):
    batch = rows(lengths)
    result = group.balanced(store.put(batch) if in_store else batch)
    assert isinstance(result, tr.BatchMeta if in_store else tr.Batch)
    assert result.ids == batch.ids and result.info["done"]
    if in_store:
        assert result.columns == ["tokens", "x", "sum", "rank"] and result.info["step"] == 3
        result = store.get(result)
    assert result["sum"].tolist() == [sum(row) for row in batch["tokens"].tolist()]
    assert set(result["rank"]) <= {0, 2}, "only the first rank of a shard is heard"
    parts = seen(group)
    assert parts[0].equals(parts[1]) and parts[2].equals(parts[3])
    assert sorted([*parts[0].ids, *parts[2].ids]) == sorted(batch.ids)
    assert len(lengths) < 2 or [part["tokens"].lengths.sum() for part in parts] == [10] * 4


@pytest.mark.parametrize("in_store", [False, True])
def test_a_group_goes_to_one_shard_and_its_prompt_counts_once(group, store, in_store):
    prompts = rows([10, 1, 10, 10, 1, 10])["tokens"]  # a has 14 tokens, as b and c have together
    batch = rows([1, 6, 1, 1, 6, 1]).with_columns(prompt_ids=prompts, group=list("abaaca"))
    shards = group.groups(store.put(batch) if in_store else batch)
    assert sorted(shard["groups"] for shard in shards) == ["aaaa", "bc"]
    with pytest.raises(tr.InputError, match="together must name one of the columns"):
        group.groups(batch.drop("group"))
    with pytest.raises(tr.InputError, match="needs dispatch='balanced'"):
        tr.register(dispatch="even", together="group")


def test_a_peer_never_reads_what_its_shard_has_just_stored(group, store):
    meta = store.put(rows([1, 1, 1]))

    def slow_reads(self):
        if self.rank % 2:
            self.reader = conversion.repeatable_get
            conversion.repeatable_get = lambda *args: time.sleep(0.3) or self.reader(*args)

    group.apply(slow_reads)
    try:
        meta = group.even(lambda self, batch: batch.with_columns(x=batch["x"] + 10 + self.rank), meta)
    finally:
        group.apply(lambda self: self.rank % 2 and setattr(conversion, "repeatable_get", self.reader))
    assert [part["x"].tolist() for part in seen(group)] == [[0, 1], [0, 1], [2], [2]]
    assert store.get(meta)["x"].tolist() == [10, 11, 14]


def test_with_all_only_rank_0_stores(group, store):
    meta = store.put(rows([1, 2]))
    result, *others = group.apply(lambda self, batch: batch.with_columns(rank=[self.rank] * 2), meta)
    assert store.get(result)["rank"] == [0, 0] and others == [None] * 3


def test_an_async_method_that_does_not_store(group, store):
    meta = store.put(batch := rows([1, 2, 3]))
    result = group.peek(batch=meta)
    assert result.ids == batch.ids and result["x"].tolist() == [0, -1, -2] and store.get(meta).equals(batch)


def test_results_of_other_types(group):
    batch = rows([1, 2, 3])
    assert group.even(lambda self, batch: {"rows": len(batch)}, batch) == [{"rows": 2}, {"rows": 1}]
    ids = group.even(lambda self, batch: list(batch.ids), batch)
    assert ids == batch.ids and type(ids) is list
    assert group.even(lambda self, batch: batch["tokens"], batch).equals(batch["tokens"])
    assert group.even(lambda self, batch: batch[::-1], batch).equals(batch)
    assert group.even(lambda self, batch: batch["x"] if len(batch) else None, batch[:1]).tolist() == [0]


def test_several_arguments_are_split_alike(group, store):
    batch = rows([1, 2, 3])
    other = store.put(batch).take([2, 0, 1])
    assert group.even(lambda self, batch, other: other["x"], batch, other=other).tolist() == [0, 1, 2]
    with pytest.raises(tr.InputError, match="every argument that is split must have the 3 rows"):
        group.even(len, batch, other=rows([1, 2, 3]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, batch: batch[:1], "shard 0: the result must have the 2 rows"),
        (lambda self, batch: [0.5], "shard 0: a list of 1 was returned for 2 rows"),
        (lambda self, batch: None if self.rank else batch, "one type, not Batch and NoneType"),
        (lambda self, batch: batch.with_info(loss=self.rank), "'loss'.* differs"),
    ],
)
def test_results_that_do_not_fit(group, function, message):
    with pytest.raises(tr.InputError, match=message):
        group.even(function, rows([1, 2, 3]))


def test_no_shard_stores_if_one_returns_other_rows(group, store):
    def short_on(rank):
        return lambda self, batch: batch.with_columns(x=batch["x"] + 1)[self.rank == rank :]

    meta = store.put(batch := rows([1, 2, 3, 4]))
    with pytest.raises(tr.WorkerError, match=r"(?s)on rank 2.*must have the 2 rows"):
        group.even(short_on(2), meta)
    assert store.get(meta).equals(batch)
    assert store.get(group.even(short_on(3), meta))["x"].tolist() == [1, 2, 3, 4], "rank 3 is not heard"


def test_calls_that_cannot_be_made(group):
    with pytest.raises(tr.InputError, match="needs a Batch or a BatchMeta"):
        group.balanced([1, 2])
    with pytest.raises(tr.InputError, match="no column 'tokens'"):
        group.balanced(rows([1]).drop("tokens"))
    with pytest.raises(tr.InputError, match="must name a Ragged"):
        group.balanced(tr.Batch({"tokens": torch.ones(2)}))
    with pytest.raises(tr.InputError, match="must pickle"):
        group.apply(threading.Lock())
    with pytest.raises(tr.WorkerError, match="cannot pickle"):
        group.apply(lambda self: threading.Lock())
    with pytest.raises(AttributeError, match="@register"):
        group.private()


def test_an_exception_brings_its_rank_and_traceback_and_nothing_is_stored(group, store):
    def explode(self, batch):
        return {}["key"] if self.rank == 3 else batch.with_columns(x=batch["x"] + 1)

    meta = store.put(batch := rows([1, 2]))
    with pytest.raises(
        tr.WorkerError, match=r"(?s)Worker.even failed on rank 3.*in explode.*KeyError"
    ) as error:
        group.even(explode, meta)
    assert __file__ in str(error.value) and '{}["key"]' in str(error.value)
    assert error.value.rank == 3 and isinstance(error.value.__cause__, KeyError)
    assert group.apply(lambda self: self.rank) == [0, 1, 2, 3] and store.get(meta).equals(batch)


def test_submitted_calls_run_in_order_and_outlast_a_deadline(group, tmp_path):
    def wait(self, path):
        while self.rank == 2 and not path.exists():
            time.sleep(0.01)
        self.log = []

    waiting = group.apply.submit(wait, tmp_path / "go")
    later = [group.first.submit(lambda self, n: self.log.append(n) or self.log, n) for n in range(3)]
    assert later[1].cancel()
    with pytest.raises(
        tr.DeadlineError, match=r"Worker.apply did not finish in 0.5 s: it waits for rank.* 2"
    ):
        waiting.result(0.5)
    (tmp_path / "go").touch()

    async def last():
        return await asyncio.wrap_future(later[2])

    assert asyncio.run(last()) == [0, 2] and waiting.result() == [None] * 4


def test_ranks_train_together_with_ddp(group, store):
    def step(self, batch):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(batch["tokens"].values.float()[:, None]).sum().backward()
        return {"gradient": model.module.weight.grad.item()}

    assert group.even(step, store.put(rows([4]))) == [{"gradient": 3.0}] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="Linux counts a process's bytes")
def test_no_payload_passes_the_driver(group, store, backend):
    if backend == "ray":
        pytest.skip("Ray moves bytes in ways that are not counted")

    def moved(rows):
        before = psutil.Process().io_counters()
        group.even(lambda self, batch: batch.with_columns(copy=batch["tokens"]), rows)
        after = psutil.Process().io_counters()
        return after.read_chars + after.write_chars - before.read_chars - before.write_chars

    batch = rows([20_000] * 64)
    assert moved(store.put(batch)) < 0.01 * batch.nbytes and moved(batch) > batch.nbytes


def test_torch_listens_on_loopback_only(group, backend):
    if backend == "ray":
        pytest.skip("Ray's workers have sockets of their own")
    for pid, threads in group.apply(lambda self: (os.getpid(), torch.get_num_threads())):
        assert {one.laddr.ip.removeprefix("::ffff:") for one in psutil.Process(pid).net_connections()} == {
            "127.0.0.1"
        }
        assert "OMP_NUM_THREADS" in os.environ or threads <= max(1, os.cpu_count() // 4)


class Clashing:
    @tr.register
    def close(self):
        pass


@pytest.mark.parametrize(
    ("worker", "options", "message"),
    [
        (Worker, {"size": 0}, "size must be"),
        (Worker, {"size": 3, "ranks_per_shard": 2}, "multiple of ranks_per_shard"),
        (Worker, {"backend": "mpi"}, "not 'mpi'"),
        (Worker, {"size": 999, "device": "cuda"}, "need a GPU each"),
        (Worker, {"args": "model"}, "args must be a tuple"),
        (Worker, {"timeout": -1}, "timeout must be"),
        (Clashing(), {}, "must be a class"),
        (Clashing, {}, "rename Clashing.close"),
        (dict, {}, "no method of dict has @register"),
    ],
)
def test_groups_that_cannot_be_made(worker, options, message):
    with pytest.raises(tr.InputError, match=message):
        tr.WorkerGroup(worker, **options)
