from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import tailrace as tr
from tailrace import Rollout  # here, so that it is loaded once, before the ranks fork
from tailrace._ranks import Ranks
from tailrace.collectives import gather_batch, gather_lists, scatter_stream
from tailrace.engines import Simulated

BY = ["prompt_ids", "response_ids"]
PROMPTS = [[1] * (1 + row) for row in range(14)]


def ranks(*sizes):
    return pytest.mark.parametrize("group", sizes, indirect=True)


def rollout():
    return Rollout([Simulated(lambda _, seed: 1 + seed % 50)], n=4)


def plain():
    with rollout() as own:
        return list(own.stream(PROMPTS, groups=13))


def same_rows(batch, other):
    return len(batch) == len(other) and tr.Batch(ids=other.ids).join(batch).equals(other)


@ranks(1, 3)
@pytest.mark.parametrize("together", [None, "group"])
def test_every_rank_gets_a_balanced_share_and_the_end(group, together):
    src = group.size() - 1
    with rollout() as own:
        stream = own.stream(PROMPTS, groups=13) if group.rank() == src else None
        shares = list(scatter_stream(stream, group, by=BY, src=src, together=together))
    for mine, batch in zip(shares, plain(), strict=True):
        assert same_rows(gather_batch(mine, group), batch)
        assert not together or all(len(rows) == 4 for rows in mine.group_by("group").values())
    prompts = len(shares[0]["prompt_ids"].values) / (4 if together else 1)  # siblings share theirs
    loads = gather_lists([prompts + len(shares[0]["response_ids"].values)], group)
    assert max(loads) < np.mean(loads) * (1.1 if together else 1.01)


@ranks(2)
def test_a_shared_prompt_counts_once(group):
    prompts = tr.Ragged.from_list([[1] * 10] * 4 + [[2] * 4, [3] * 4, [4] * 3] + [[5] * 13] * 2)
    columns = {"prompt_ids": prompts, "response_ids": prompts[:, :1], "group": [*"aaaabcdee"]}
    [mine] = scatter_stream([tr.Batch(columns)], group, by=BY, together="group")
    tokens = sum(len(rows["prompt_ids"][0]) + len(rows) for rows in mine.group_by("group").values())
    assert sorted(gather_lists([tokens], group)) == [20, 23]  # of 14, 5, 5, 4 and 15


@ranks(3)
def test_steps_arrive_in_parts(group):
    with rollout() as own:
        steps = own.stream(PROMPTS, groups=13).in_parts(groups=5) if group.rank() == 0 else None
        parts = [list(step) for step in scatter_stream(steps, group, by=BY)]
    assert list(map(len, parts)) == [3, 1]
    for mine, batch in zip(parts, plain(), strict=True):
        assert same_rows(gather_batch(tr.Batch.concat(mine), group), batch)


@ranks(3)
def test_an_error_reaches_every_rank_and_all_may_ask_again(group):
    def give(item):
        if isinstance(item, BaseException):
            raise item
        return item

    first = group.rank() == 0
    items = [tr.DeadlineError("late"), KeyError("answer"), KeyboardInterrupt(), "text", tr.Batch(), *plain()]
    shares = scatter_stream(map(give, items) if first else None, group, by=BY)
    for ours, theirs, words in [
        (tr.DeadlineError, tr.DeadlineError, "late"),
        (KeyError, tr.RolloutError, "answer"),
        (KeyboardInterrupt, tr.RolloutError, None),
        (tr.InputError, tr.InputError, "must yield batches"),
    ]:
        with pytest.raises(ours if first else theirs, match=words):
            next(shares)
    assert [len(gather_batch(mine, group)) for mine in shares] == [0, 52, 4]


@ranks(3)
def test_bad_arguments_are_refused_on_every_rank(group):
    batches = plain()
    for stream, options, words in [
        (None, {}, "src must give a stream"),
        (batches[0], {}, "src must give a stream"),
        (batches, {"src": group.rank()}, "disagree"),
        (batches, {"cost": 3}, "cost must be a function"),
        (batches, {"by": "tokens"}, "by must name Ragged columns"),
        (batches, {"together": "team"}, "together must name one of"),
    ]:
        with pytest.raises(tr.InputError, match=words):
            next(scatter_stream(stream, group, **{"by": BY, **options}))


@ranks(3)
def test_ranks_without_a_cpu_backend_agree_without_an_all_to_all(group):
    own = Ranks("call", group)
    own.device = "cpu:0" if own.device == "cpu" else own.device  # gloo, by the route of any other device
    with mock.patch.object(dist, "all_to_all_single", side_effect=AssertionError):
        assert own.share(group.rank()) == [0, 1, 2]


def test_a_process_alone_gets_everything():
    batch = tr.Batch({"tokens": tr.Ragged.from_list([[1, 2], [3]]), "reward": torch.ones(2)})
    [mine] = scatter_stream([batch], by="tokens")
    assert mine.equals(batch)
