import contextlib
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import tailrace as tr
from tailrace import Batch, InputError, Ragged
from tailrace.collectives import (
    broadcast_batch,
    gather_batch,
    gather_lists,
    gather_rows,
    micro_batches,
    rebalance,
    scatter_batch,
)
from tailrace.interop import nemo
from tailrace.training import group_advantages, loss_weights

DTYPES = sorted(
    {one for one in vars(torch).values() if isinstance(one, torch.dtype) and "torch.q" not in str(one)},
    key=str,
)
BY = ["prompt_ids", "response_ids"]


def ranks(*sizes):
    return pytest.mark.parametrize("group", sizes, indirect=True)


def device():
    return "cuda" if dist.is_initialized() and dist.get_backend() == "nccl" else "cpu"


def rollout(rank, lengths):
    """A rank's rows, with a column of each kind. Each is a prompt of one token and its response."""
    random, rows = np.random.default_rng(rank), len(lengths)
    responses = Ragged.from_lengths(random.integers(0, 99, sum(lengths) - rows), [n - 1 for n in lengths])
    columns = {
        "group": torch.arange(rows) // 2,
        "prompt_ids": Ragged.from_lengths(random.integers(0, 99, rows), [1] * rows),
        "response_ids": responses,
        "response_mask": responses.with_values(responses.values >= 0),
        "routes": responses.with_values(torch.ones(len(responses.values), 3, dtype=torch.bfloat16) * rank),
        "pairs": Ragged.from_lengths(Ragged.from_lengths(torch.arange(2 * rows), [1] * 2 * rows), [2] * rows),
        "note": [{"rank": rank} if row % 2 else None for row in range(rows)],
    }
    return Batch(columns, ids=[f"{rank}-{row}" for row in range(rows)], info={"step": 3}).to(device())


def uneven(group):
    """Every rank's rows. Rank 1 has none."""
    random = np.random.default_rng(0)
    return [
        rollout(rank, random.integers(1, 50, rows))
        for rank, rows in enumerate([41, 0, 7, 16][: group.size()])
    ]


def load(batch):
    return int(sum(batch[name].lengths.sum() for name in BY))


@contextlib.contextmanager
def all_raise(group, message):
    """Every rank raises the same error, and the group still works."""
    with pytest.raises(InputError, match=message) as caught:
        yield
    assert gather_lists([str(caught.value)], group) == [str(caught.value)] * group.size()


@contextlib.contextmanager
def traffic():
    """The bytes that this rank hands to each collective call."""
    sizes = []

    def counted(name, argument):
        real = getattr(dist, name)
        return mock.patch.object(
            dist, name, lambda *a, **k: sizes.append(a[argument].nbytes) or real(*a, **k)
        )

    with counted("broadcast", 0), counted("all_to_all_single", 1):
        yield sizes


# Tensors and lists


@pytest.mark.parametrize("counts", [(3, 0, 5, 1), (900, 2, 0, 700), (0, 5, 0, 0), (0, 0, 0, 0)])
def test_rows_keep_their_bits_in_every_dtype(group, counts):
    counts = counts[: group.size()]
    for dtype in DTYPES:
        top = 2 if dtype == torch.bool else 256  # random bits hold NaNs of every kind
        raw = torch.tensor(np.random.default_rng(0).integers(0, top, (sum(counts) + 1, 6 * dtype.itemsize)))
        raw = raw.to(device(), torch.uint8)
        rows = gather_rows(raw.view(dtype).view(-1, 2, 3)[1:].split(counts)[group.rank()], group)
        assert (rows.dtype, rows.shape, rows.device) == (dtype, (sum(counts), 2, 3), raw.device)
        assert not len(rows) or torch.equal(rows.view(torch.uint8).flatten(1), raw[1:]), dtype


@pytest.mark.parametrize("rows", [1, 2000])
def test_rows_of_any_strides(group, rows):
    def views(rank):
        base = torch.arange(rows * 6.0, device=device()).view(6, rows) + rank
        waves = torch.complex(base, base + 1)[0]
        zeros = -torch.zeros(1, device=device()).expand(rows)
        return [
            base.T,
            base.T[:, 0],
            base[0, 0].expand(rows),
            zeros,
            waves.conj(),
            waves.conj().imag,
            base[:, :0],
        ]

    for own, *parts in zip(views(group.rank()), *map(views, range(group.size())), strict=True):
        gathered, expected = gather_rows(own.requires_grad_(), group), torch.cat(parts)
        assert torch.equal(gathered, expected) and not gathered.requires_grad
        assert torch.equal(gathered.real.signbit(), expected.real.signbit())


def test_rows_from_the_host_come_back_to_it(group):
    rows = gather_rows(torch.full((5000,), group.rank()), group)
    assert rows.is_cpu and torch.equal(rows, torch.arange(group.size()).repeat_interleave(5000))


@pytest.mark.parametrize("size", [1, 9000])
def test_lists(group, size):
    lists = [[{rank}, "x" * size * rank][:rank] for rank in range(group.size())]
    assert gather_lists(lists[group.rank()], group) == [item for items in lists for item in items]


@ranks(4)
def test_the_default_group_under_nemos_names(group):
    rank = group.rank()
    rows = nemo.rebalance_nd_tensor(tensor=torch.full((rank, 1), rank), group=None)
    assert rows.tolist() == [[1], [2], [2], [3], [3], [3]]
    assert nemo.gather_jagged_object_lists(local_objects=[rank] * rank, group=None) == [1, 2, 2, 3, 3, 3]


def test_a_process_without_a_process_group():
    batch = rollout(0, [3, 1, 4])
    for rows in (torch.ones(3, 2), torch.ones(3000, 2)):
        assert torch.equal(gather_rows(rows), rows) and gather_rows(rows).data_ptr() != rows.data_ptr()
    assert gather_lists([1, "a"]) == [1, "a"]
    moved = rebalance(batch, by=BY)
    results = [gather_batch(batch), gather_batch(batch, dst=0), scatter_batch(batch), broadcast_batch(batch)]
    assert all(batch.equals(one) for one in [*results, moved.batch, moved.restore(moved.batch)])
    assert sorted(map(load, micro_batches(batch, by=BY, max_tokens=4))) == [4, 4]
    with pytest.raises(InputError, match=r"^row 2 has 4 tokens"):
        micro_batches(batch, by=BY, max_tokens=3)
    with pytest.raises(InputError, match="a process group that has this rank"):
        gather_rows(torch.ones(1), dist.GroupMember.NON_GROUP_MEMBER)


# Batches


def test_gather_scatter_and_broadcast(group):
    parts, rank, last = uneven(group), group.rank(), group.size() - 1
    whole = Batch.concat(parts)
    assert gather_batch(parts[rank], group).equals(whole)
    assert gather_batch(parts[rank], group)["routes"].device.type == device()
    gathered = gather_batch(parts[rank], group, dst=last)
    assert gathered.equals(whole) if rank == last else gathered is None
    assert broadcast_batch(gathered, group, src=last).equals(whole)
    assert scatter_batch(parts if rank == last else None, group, src=last).equals(parts[rank])
    share = scatter_batch(gathered, group, src=last)
    assert abs(len(share) - len(whole) / group.size()) < 1 and gather_batch(share, group).equals(whole)


@ranks(3)
@pytest.mark.parametrize("rows", [0, 1])
def test_a_rank_without_rows_needs_no_columns(group, rows):
    only = rollout(1, [5] * rows)
    own = only if group.rank() == 1 else Batch()
    assert gather_batch(own, group).equals(only)
    moved = rebalance(own, group, by=BY)
    assert moved.batch.columns == only.columns and len(moved.batch) == len(own)
    assert list(moved.restore(moved.batch["note"] if len(own) else None)) == [None] * len(own)
    assert micro_batches(own, group, by=BY)[0].columns == only.columns


@ranks(2)
def test_the_number_of_calls_does_not_grow_with_columns(group):
    def calls(columns):
        tokens = Ragged.from_list([[1, 2]] * (4 * group.rank() + 1))
        batch = Batch({f"c{column}": tokens for column in range(columns)})
        with traffic() as sizes:
            gather_batch(batch, group), gather_batch(batch, group, dst=0)
            scatter_batch(batch, group), broadcast_batch(batch, group)
            moved = rebalance(batch, group, by="c0")
            moved.restore(moved.batch)
        return len(sizes)

    assert 0 < calls(1) == calls(60)
    assert calls(60) < calls(400) == calls(800)  # long descriptions take a second round


def test_rebalance_and_restore(group):
    parts = uneven(group)
    own, whole = parts[group.rank()], Batch.concat(parts)
    moved = rebalance(own, group, by=BY)
    assert load(moved.batch) <= 1.01 * load(whole) / group.size()
    assert gather_batch(moved.batch, group).join(whole).columns == whole.columns
    assert moved.restore(moved.batch[::-1]).equals(own)
    assert moved.restore(moved.batch["pairs"]).equals(own["pairs"])
    assert moved.restore(list(moved.batch.ids)) == list(own.ids)
    back = moved.restore(moved.batch["group"].float().requires_grad_())
    assert torch.equal(back, own["group"].float()) and not back.requires_grad


@ranks(2)
def test_only_the_rows_that_must_move_are_sent(group):
    own = rollout(group.rank(), [[9000, 9000, 500, 500], [9000, 9000]][group.rank()])
    with traffic() as sizes:
        moved = rebalance(own, group, by=BY)
    assert moved.batch.ids == [["0-0", "0-1", "0-2"], ["0-3", "1-0", "1-1"]][group.rank()]
    assert sum(sizes) < own[:1].nbytes / 2
    assert rebalance(moved.batch, group, by=BY).batch.equals(moved.batch)


@ranks(2)
def test_rebalance_by_cost(group):
    own = rollout(group.rank(), [[4, 2, 2, 2, 2], []][group.rank()])
    moved = rebalance(own, group, by=BY, cost=np.square)
    assert sorted(gather_lists([load(moved.batch)], group)) == [4, 8]


@ranks(4)
def test_tensor_parallel_peers_get_the_same_rows(group):
    shards, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    peers, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    moved = rebalance(rollout(shards.rank(), [[9, 5, 4], []][shards.rank()]), shards, by=BY)
    steps = Batch.concat(micro_batches(moved.batch, shards, by=BY, max_tokens=9, min_steps=2))
    assert load(moved.batch) == 9 and broadcast_batch(steps, peers).equals(steps)


# Micro-batches


@ranks(2)
def test_a_short_rank_gets_fillers(group):
    own = rollout(group.rank(), [[8, 8, 8], [2]][group.rank()])
    own = own.with_columns(weights=loss_weights(own["response_mask"], across=group))
    steps = micro_batches(own, group, by=BY[::-1], max_tokens=8)
    assert list(map(load, steps)) == [[8, 8, 8], [2, 1, 1]][group.rank()]
    fillers = [part for part in steps if part.info.get("filler")]
    assert len(fillers) == 2 * group.rank()
    for filler in fillers:
        assert filler["group"].tolist() == [-1] and filler["prompt_ids"].tolist() == [[0]]
        assert filler["weights"].tolist() == [[]] and filler["note"] == [None]
    assert len(Batch.concat(steps)) == 3  # so fillers have the columns, dtypes and devices of real rows
    assert steps.restore(list(steps)).equals(own)
    tokens = [part["response_ids"].values for part in steps]
    assert steps.restore(tokens, lengths=own["response_ids"].lengths).equals(own["response_ids"])


@ranks(2)
def test_a_fillers_columns_line_up_with_its_token(group):
    tokens = Ragged.from_list([[10, 11, 12], [20, 21]])
    batch = Batch(
        {"tokens": tokens, "mask": tokens.to(torch.bool), "logprobs": tokens[:, 1:], "group": ["a", "b"]}
    )
    (part,) = micro_batches(batch[: 2 * group.rank()], group, by="tokens")
    if group.rank() == 0:
        assert [part[name].tolist() for name in batch.columns[:3]] == [[[0]], [[False]], [[]]]
        assert part["group"] == [None]


@ranks(2)
def test_a_rank_spreads_its_rows_over_the_agreed_steps(group):
    own = rollout(group.rank(), [[7] * 7, [2] * 8][group.rank()])
    steps = micro_batches(own, group, by=BY, max_tokens=8, step_multiple=4)
    assert list(map(load, steps)) == [[7] * 7 + [1], [2] * 8][group.rank()]

    def overshoot(lengths, min_steps=1, **options):
        return tr.plan(lengths, min_steps=min_steps + (min_steps > 1), **options)

    with mock.patch("tailrace.collectives.steps.plan", overshoot):
        steps = micro_batches(own, group, by=BY, max_tokens=8)
    assert len(steps) == 7 and steps.restore(list(steps)).equals(own)


def test_advantages_of_siblings_on_other_ranks(group):
    random = np.random.default_rng(0)
    rewards, labels = torch.tensor(random.normal(size=30)), random.integers(0, 4, 30)
    own = np.flatnonzero(random.choice([0, 2, 3], 30) % group.size() == group.rank())
    advantages = group_advantages(rewards[own], labels[own], across=group)
    assert torch.equal(advantages, group_advantages(rewards, labels)[own])


# One rank's bad input


@ranks(2, 3)
def test_every_rank_raises(group):
    odd = group.rank() == 1
    batch = rollout(group.rank(), [20, 3] * 3 if odd else [4])
    locked = batch.with_columns(note=[threading.Lock() if odd else None] * len(batch))
    retyped = batch.with_columns(routes=batch["routes"].to(torch.float32)) if odd else batch
    moved = rebalance(batch, group, by=BY)
    notes = [threading.Lock() if group.rank() == 0 else None] * len(moved.batch)
    same_ids = batch.with_ids(map(str, range(len(batch))))
    cases = {
        "float32 rows of shape .* rank 1 has int32": lambda: gather_rows(
            torch.ones(1, dtype=torch.int32 if odd else None), group
        ),
        r"shape \[2\], but rank 1 .* shape \[3\]": lambda: gather_rows(torch.ones(0, 2 + odd), group),
        "rank 1: tensor must have at least one": lambda: gather_rows(torch.ones([] if odd else [1]), group),
        "rank 1: TypeError: cannot pickle": lambda: gather_lists(locked["note"], group),
        "rank 1: items must be a list, not {'loss'": lambda: gather_lists({"loss": 1} if odd else [], group),
        "rank 0 called gather_rows, but rank 1 called gather_lists": lambda: (
            gather_lists if odd else gather_rows
        )(torch.ones(1), group),
        "column 'note': rank 0 has cells, but rank 1 has none": lambda: gather_batch(
            batch.drop("note") if odd else batch, group
        ),
        "column 'routes'.*bfloat16.*rank 1 has ragged float32": lambda: rebalance(retyped, group, by=BY),
        "column 'routes'": lambda: micro_batches(retyped, group, by=BY),
        "rank 1: .*column 'note'": lambda: gather_batch(locked, group),
        "^rank 1: .*column 'note'": lambda: rebalance(locked, group, by=BY),
        "rank 1: .*'note'": lambda: scatter_batch(locked, group, src=1),
        "rank 0: .*column '<outputs>'": lambda: moved.restore(notes),
        "rank 1: .*must have the same ids": lambda: moved.restore(moved.batch[odd:]),
        "rank 1: batch must be a Batch, not None": lambda: broadcast_batch(None, group, src=1),
        "rank 0: src must give a Batch or": lambda: scatter_batch([batch], group),
        "src must be one of the group's": lambda: broadcast_batch(batch, group, src=3),
        "src=0, but rank 1 has src=1": lambda: broadcast_batch(batch, group, src=int(odd)),
        "dst=None, but rank 1 has dst=0": lambda: gather_batch(batch, group, dst=0 if odd else None),
        "rank 0: ids must be unique": lambda: gather_batch(same_ids, group, dst=0),
        "ids must be unique": lambda: rebalance(same_ids, group, by=BY),
        r"info\['step'\] differs": lambda: rebalance(batch.with_info(step=int(odd)), group, by=BY),
        "rank 1: by must name Ragged.*not 'group'": lambda: rebalance(
            batch, group, by="group" if odd else BY
        ),
        "rank 1: cost must give": lambda: rebalance(batch, group, by=BY, cost=lambda lengths: lengths - 4),
        "disagree in rebalance": lambda: rebalance(batch, group, by=BY, tolerance=int(odd)),
        "rank 1: row 0 has 21 tokens, more than max_tokens=20": lambda: micro_batches(
            rollout(0, [20 + odd]), group, by=BY, max_tokens=20
        ),
        "rank 1: mask must be": lambda: loss_weights(None if odd else batch["response_mask"], across=group),
        "ranks disagree": lambda: loss_weights(batch["response_mask"], averaged_over=1 + odd, across=group),
        "rank 1: rewards must be finite": lambda: group_advantages([None if odd else 1], [0], across=group),
    }
    for message, call in cases.items():
        with all_raise(group, message):
            call()
