import copy
import operator
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rows import assert_identical, batches, model, schema, sizes

import tailrace as tr
from tailrace import Batch, InputError, Ragged

bounds = st.none() | st.integers(-6, 6)


def example(ids="abc"):
    tokens = Ragged.from_list([[10, 11, 12], [20, 21], []])
    columns = {"tokens": tokens, "reward": torch.tensor([0.5, 1, 0.5]), "answer": ["4", "9", None]}
    return Batch(columns, ids=list(ids), info={"step": 3})


@given(batches(), st.data())
def test_take_and_repeat(batch, data):
    rows = model(batch)
    indices = data.draw(st.lists(st.integers(-len(rows), len(rows) - 1), max_size=6)) if rows else []
    times, numbers = data.draw(st.integers(0, 3)), list(range(len(rows)))
    for result, wanted in [
        (batch.take(indices), [numbers[index] for index in indices]),
        (batch.repeat(times), sorted(numbers * times)),
        (batch.repeat(times, interleave=False), numbers * times),
    ]:
        assert [values for _, values in model(result)] == [rows[row][1] for row in wanted]
        assert schema(result) == schema(batch)
        assert len(set(result.ids)) == len(wanted)
        assert all(id.startswith(rows[row][0]) for id, row in zip(result.ids, wanted, strict=True))


@given(batches(), st.data(), bounds, bounds, st.sampled_from([None, 2, -1]))
def test_slices_masks_split_and_concat(batch, data, start, stop, step):
    rows = model(batch)
    assert model(batch[start:stop:step]) == rows[start:stop:step]
    mask = [data.draw(st.booleans()) for _ in rows]
    assert model(batch[torch.tensor(mask)]) == [row for row, kept in zip(rows, mask, strict=True) if kept]
    wanted = data.draw(sizes(len(rows)))
    parts = batch.split(wanted)
    assert [len(part) for part in parts] == wanted
    assert [row for part in parts for row in model(part)] == rows
    assert_identical(Batch.concat(parts), batch)


@given(batches(), st.data())
def test_columns_meet_by_id(batch, data):
    first = batch.columns[: data.draw(st.integers(0, 4))]
    shuffled = batch.take(data.draw(st.permutations(range(len(batch)))))
    assert_identical(batch.select(*first).join(shuffled.drop(*first[1:])), batch)


@given(batches(), st.data())
def test_group_by(batch, data):
    keys = [data.draw(st.integers(0, 2)) for _ in range(len(batch))]
    batch = batch.with_columns(key=data.draw(st.sampled_from([list, torch.tensor]))(keys))
    wanted = {}
    for key, row in zip(keys, model(batch), strict=True):
        wanted.setdefault(key, []).append(row)
    assert [(key, model(group)) for key, group in batch.group_by("key").items()] == list(wanted.items())


@given(batches(), st.data(), st.integers(1, 3))
def test_cut_and_restore(batch, data, ranks):
    lengths = [data.draw(st.integers(0, 4)) for _ in range(len(batch))]
    plan = tr.plan(lengths, ranks=ranks, max_tokens=4)
    rows, parts = model(batch), batch.cut(plan)
    for rank, steps in enumerate(plan.indices):
        wanted = [[rows[row] for row in step] for step in steps]
        assert (
            [model(part) for part in parts[rank]] == [model(part) for part in batch.cut(plan, rank)] == wanted
        )
        if own := sorted(row for step in steps for row in step):
            assert model(Batch.restore(parts[rank], plan, rank)) == [rows[row] for row in own]
    if rows:
        assert_identical(Batch.restore(parts, plan), batch)
        columns = {n: Batch.restore([[p[n] for p in own] for own in parts], plan) for n in batch.columns}
        assert_identical(batch.with_columns(columns), batch)


def test_restoring_keeps_gradients_and_ignores_empty_steps():
    values = torch.arange(23.0, requires_grad=True)
    batch = Batch({"x": Ragged.from_lengths(values, [7, 1, 7, 8])})
    plan = tr.plan(batch["x"].lengths, ranks=2, max_tokens=8)
    parts = batch.cut(plan)
    squares = [[part["x"].values ** 2 if len(part) else None for part in own] for own in parts]
    restored = Batch.restore(squares, plan, lengths=batch["x"].lengths)
    assert restored.equals(batch["x"].with_values(values**2))
    firsts = [[part["x"][:, :1].values if len(part) else torch.ones(1) for part in own] for own in parts]
    assert Batch.restore(firsts, plan).tolist() == [0, 7, 8, 15]
    restored.values.sum().backward()
    assert torch.equal(values.grad, 2 * values)


def test_a_rank_without_rows_restores_to_no_rows():
    batch, plan = example(), tr.plan([3, 2, 0], ranks=4)
    (rank, *_) = (rank for rank, steps in enumerate(plan.indices) if not len(steps[0]))
    assert_identical(Batch.restore(batch.cut(plan, rank), plan, rank), batch[:0])
    assert len(Batch.restore([None], plan, rank)) == 0


def test_tensors_stay_on_their_device():
    batch = example().to("meta")
    result = Batch.concat(batch.repeat(2).split([1, 5]))
    padded, mask = result["tokens"].to_padded()
    assert {t.device.type for t in (result["tokens"].values, result["reward"], padded, mask)} == {"meta"}


def test_column_operations_leave_the_batch_as_it_was():
    batch = example()
    assert batch.rename(reward="answer", answer="reward")["reward"] == ["4", "9", None]
    assert batch.drop("reward").columns == ["tokens", "answer"]
    assert batch.select().ids == ["a", "b", "c"]
    assert batch.with_columns(reward=np.array([1, 2, 3]))["reward"].dtype == torch.int64
    assert batch.with_columns(text=np.array(["x", "y", "z"]))["text"] == ["x", "y", "z"]
    assert batch.with_info(epoch=1).info == {"step": 3, "epoch": 1}
    assert batch.with_ids(["x", "y", "z"]).ids[-1] == "z"
    assert [row["answer"] for row in batch] == ["4", "9", None]
    assert_identical(batch, example())


def test_columns_keep_lengths_of_their_own():
    tokens = example()["tokens"][:2]
    batch = Batch({"tokens": tokens, "logprobs": Ragged.from_list([[-1.0, -2.0], [-3.0]])}).take([1, 0])
    assert batch["logprobs"].tolist() == [[-3.0], [-1.0, -2.0]]
    assert (batch["tokens"][:, :-1].tolist(), batch["tokens"][:, 1:].tolist()) == (
        [[20], [10, 11]],
        [[21], [11, 12]],
    )


def test_the_ids_of_copies():
    assert example().repeat(1).ids == ["a", "b", "c"]
    assert example()[:2].repeat(2, interleave=False).ids == ["a#0", "b#0", "a#1", "b#1"]
    assert example().take([2, 0, -1]).ids == ["c#0", "a", "c#1"]
    assert Batch(ids=["a", "a#0"]).take([0, 0, 1]).ids == ["a#0", "a#1", "a#0#0"]


@pytest.mark.parametrize("prefix", ["", "é" * 5, "p" * 200])
def test_one_repeat_among_many_ids_is_found(prefix):
    batch = Batch(ids=[f"{prefix}{row}" for row in range(2000)])
    assert Batch.concat(batch.split([1000, 1000])).ids == batch.ids
    assert batch.join(batch.with_columns(row=torch.arange(2000))[::-1])["row"].tolist() == list(range(2000))
    with pytest.raises(InputError, match=f"these repeat: '{prefix}7'$"):
        Batch.concat([batch, batch[7:8]])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_made_up_ids_differ_across_batches_and_forks():
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        os.write(write, Batch({"a": [1]}).ids[0].encode())
        os._exit(0)
    os.close(write)
    os.waitpid(child, 0)
    with os.fdopen(read) as pipe:
        ids = {pipe.read(), Batch({"a": [1]}).ids[0], Batch({"a": [1]}).ids[0]}
    assert len(ids - {""}) == 3


def test_equality_is_strict():
    cells = [1, 1.0, True, 0.0, -0.0, float("nan"), None, [], (), {}, "1", b"1", [1], {"a": 1}, {"a": 2}]
    cells += [np.ones(1), np.ones(1, "f4"), np.zeros(1), torch.ones(1), torch.zeros(1), -torch.zeros(1)]
    cells += [torch.tensor([torch.nan]), torch.ones(1, 1)]
    forms = [Batch({"a": [cell]}, ids=["x"]) for cell in cells]
    forms += [forms[0].with_ids(["y"]), forms[0].with_info(a=1), forms[0].rename(a="b")]
    for one in forms:
        assert [one.equals(other) for other in forms] == [one is other for other in forms]
    nans = torch.tensor([torch.nan, 1])
    assert Batch({"a": nans}, ids=["x", "y"]).equals(
        Batch({"a": nans.copysign(torch.tensor([-1, 1]))}, ids=["x", "y"])
    )


def test_rows_without_a_number_group_together():
    assert [len(g) for g in Batch({"a": torch.tensor([torch.nan, 1, torch.nan])}).group_by("a").values()] == [
        2,
        1,
    ]


def test_memory_is_close_to_the_payload():
    tokens = Ragged.from_lengths(torch.zeros(64 * 4096, dtype=torch.int64), [64] * 4096)
    others = {
        str(d): Ragged.from_lengths(tokens.values.to(d), tokens.lengths) for d in (torch.float32, torch.bool)
    }
    batch = Batch({"tokens": tokens, **others, "answer": [f"answer {row}" for row in range(4096)]})
    assert 1 < batch[::-1].nbytes / (13 * 64 * 4096) < 1.15


def test_repr():
    assert repr(example().drop("answer")).splitlines() == [
        "Batch(3 rows, 119 B)",
        "  tokens      72 B  ragged int64, lengths 0 to 3 (mean 1.7)",
        "  reward      12 B  float32",
        "  info: {'step': 3}",
    ]
    assert "\x1b" not in repr(Batch({"\x1b[2J": ["\x1b"]}, info={"\x1b": 1}))


def test_pyarrow_loads_only_when_needed():
    code = "import sys, tailrace; tailrace.Batch({'a': [1]}).to_bytes(); sys.exit('pyarrow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


PLAN = tr.plan([3, 2, 1], ranks=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.with_columns(x=[1]), "column 'x' has 1 rows, but the batch has 3"),
        (lambda b: b.with_columns(x="abc"), "column 'x' must be a Ragged, a tensor or a list"),
        (lambda b: b.with_columns({1: [1, 2, 3]}), "names must be strings"),
        (lambda b: b.with_ids([1, 2, 3]), "ids must be strings, not 1"),
        (lambda b: b.with_ids("xyz"), "sequence of strings"),
        (lambda b: b.with_ids(["x", "y", "x"]), "repeat: 'x'"),
        (lambda b: b.with_ids({"x", "y", "z"}), "sequence of strings"),
        (lambda b: b.with_columns([1, 2, 3]), "columns must be a dict"),
        (lambda b: b.with_info("step"), "info must be a dict"),
        (lambda b: b.rename("reward"), "names must be a dict"),
        (lambda b: b.to(torch.float16), "not to torch.float16"),
        (lambda b: b.take([0.5]), r"integers, not \[0.5\]"),
        (lambda b: b[b["answer"] == "4"], "False is neither a row number nor a mask"),
        (lambda b: b[np.True_], "True is neither"),
        (lambda b: b[b["reward"].sum() > 0], "True is neither"),
        (lambda b: b["tokens"][True], "True is neither"),
        (lambda b: b.ids[True], "True is neither"),
        (lambda b: b[torch.tensor(1.0)], "must be an integer"),
        (lambda b: b[0, 1], "one index"),
        (lambda b: b.ids[[0, 1]], "a row number or a slice"),
        (lambda b: b.cut([[0, 1, 2]]), "what tailrace.plan returns"),
        (lambda b: Batch.restore(PLAN, [[b]]), "what tailrace.plan returns"),
        (lambda b: Batch.restore(None, PLAN), "a list for each rank, not None"),
        (lambda b: b.take([True]), "a mask of 1 entries"),
        (lambda b: b.split([1, 1]), "add up to 3, not 2"),
        (lambda b: b.repeat(-1), "times"),
        (lambda b: b.rename(reward="answer"), "one name"),
        (lambda b: b.group_by("tokens"), "not hashable"),
        (lambda b: b.join(example("abz")), "only the first has 'c'; only the second has 'z'"),
        (lambda b: b.join(example("bac")), "column 'tokens' differs"),
        (lambda b: b.join(b.with_info(step=4)), r"info\['step'\] differs: 3 and 4"),
        (lambda b: Batch.concat([b, b]), "repeat: 'a', 'b', 'c'"),
        (lambda b: Batch.concat([b, example("xyz").drop("reward")]), "columns 'reward'"),
        (lambda b: Batch.concat([b, example("xyz").with_columns(reward=[1, 2, 3])]), "column 'reward'"),
        (lambda b: b[:2].cut(PLAN), "for 3 rows, but the batch has 2"),
        (lambda b: b.cut(PLAN, 1), "no rank 1"),
        (lambda b: Batch.restore([torch.ones(3)], PLAN), "a list for each rank"),
        (
            lambda b: Batch.restore([[torch.ones(6)]], PLAN),
            "rank 0, step 0 has 6 rows, but the step has 3 rows",
        ),
        (lambda b: Batch.restore([[torch.ones(1, 6)]], PLAN, lengths=[3, 2, 1]), "the step has 6 tokens"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(example())


def test_missing_rows_and_columns():
    with pytest.raises(IndexError, match="row -4 is out of range for 3 rows"):
        example().take([0, -4])
    with pytest.raises(KeyError, match="no column 'token'; the columns are"):
        example().drop("token")


def test_drop_info():
    one, other = example().with_info(kind="a"), example("xyz").with_info(step=4)
    assert Batch.concat([one.drop_info("step"), other.drop_info("step")]).info == {"kind": "a"}
    assert one.info == {"step": 3, "kind": "a"}
    with pytest.raises(KeyError, match="no key 'stop'; its keys are"):
        one.drop_info("stop")


def test_no_column_of_cells_can_be_edited(tmp_path):
    batch = example()
    batch.save(tmp_path / "a.parquet")
    edits = [
        *(operator.methodcaller(name) for name in ("pop", "clear", "sort", "reverse")),
        *(operator.methodcaller(name, "4") for name in ("append", "extend", "remove", "__iadd__")),
        *(operator.methodcaller(name, 0) for name in ("__delitem__", "__imul__")),
        *(operator.methodcaller(name, 0, "4") for name in ("insert", "__setitem__")),
    ]
    for result in (
        batch.select("answer"),
        batch[:],
        batch[[0, 1, 2]],
        batch.split([3])[0],
        batch.cut(PLAN)[0][0],
        Batch.concat([batch]),
        Batch({"answer": np.array(batch["answer"], object)}),
        Batch.from_bytes(batch.to_bytes()),
        Batch.load(tmp_path / "a.parquet"),
        pickle.loads(pickle.dumps(batch)),
        copy.deepcopy(batch),
    ):
        for edit in edits:
            with pytest.raises(TypeError, match="read-only"):
                edit(result["answer"])
        assert result["answer"] == ["4", "9", None]


def test_a_column_of_cells_is_a_list_everywhere_else():
    column = example()["answer"]
    for own in (column[:], column.copy(), copy.deepcopy(column), Batch.restore([[column]], PLAN)):
        assert type(own) is list and own == column
    nested = Batch({"all": [column]}, info={"answers": column})
    assert Batch.from_json(nested.to_json()).equals(nested)
