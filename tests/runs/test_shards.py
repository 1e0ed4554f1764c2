"""All shards read as one table, whatever their columns."""

import itertools
import json
import os

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tailrace as tr
from tailrace.batch import Batch, Ragged
from tailrace.runs import Run

ABSENT = object()
ONE_TYPE = [
    [None, "a"],
    [ABSENT, 2**62 + 1],
    [[], [1], None, [None]],
    [{"a": None, "b": []}, {"a": "x", "b": [0.5]}, ABSENT],
    [b"\xff", None],
]
MIXED = [
    [4, "4", None],
    [1, 1.0, True],
    [{"a": 1}, {"b": 1}, ABSENT],
    ["hello", [{"role": "user", "content": "hello"}]],
    [[1, "a"], '[1,"a"]'],
]


def write(folder, cells):
    with Run(folder) as run:
        for number, cell in enumerate(cells):
            columns = {"n": [number]} if cell is ABSENT else {"cell": [cell], "n": [number]}
            run.add(Batch(columns, ids=[str(number)]), metrics={})
    return [None if cell is ABSENT else cell for cell in cells]


def loaded(folder):
    return [Batch.load(path) for path in sorted((folder / "samples").iterdir())]


def with_pandas(samples, _):
    return pd.read_parquet(samples, dtype_backend="pyarrow")["cell"].array.__arrow_array__().to_pylist()


def with_datasets(samples, cache):
    datasets = pytest.importorskip("datasets")
    files = sorted(map(str, samples.iterdir()))
    return [row["cell"] for row in datasets.Dataset.from_parquet(files, cache_dir=str(cache))]


@pytest.mark.parametrize("read", [with_pandas, with_datasets])
@pytest.mark.parametrize("cells", ONE_TYPE + MIXED)
def test_columns_that_vary_between_shards(tmp_path, cells, read):
    for number, order in enumerate(itertools.islice(itertools.permutations(cells), 0, None, len(cells) - 1)):
        expected = write(tmp_path / str(number), order)
        found = read(tmp_path / str(number) / "samples", tmp_path / "cache")
        is_mixed = any(cells is mixed for mixed in MIXED)
        assert repr(list(map(json.loads, found)) if is_mixed else found) == repr(expected)


scalars = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2) | st.binary(max_size=2)
)
trees = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab$"), inner) | st.tuples(inner)
    ),
    max_leaves=3,
)


@settings(max_examples=60)
@given(st.lists(trees | st.just(ABSENT), min_size=2, max_size=4))
def test_no_cell_is_lost(tmp_path_factory, cells):
    folder = tmp_path_factory.mktemp("run")
    expected = write(folder, cells)
    found = [batch["cell"][0] if "cell" in batch.columns else None for batch in loaded(folder)]
    assert repr(found) == repr(expected)
    first, *others = map(pq.read_schema, (folder / "samples").iterdir())
    assert all(schema == first for schema in others)


def test_tensors_that_are_absent_or_change_their_width(tmp_path):
    parts = [{"kept": torch.ones(1, 2)}, {"reward": torch.tensor([0.5])}, {"reward": [0.1]}]
    with Run(tmp_path) as run:
        (tmp_path / "samples" / ".notes").write_text("mine")
        for columns in parts:
            run.add(Batch(columns), metrics={})
    assert pq.read_table(tmp_path / "samples")["reward"].to_pylist() == [None, 0.5, 0.1]
    assert torch.equal(Batch.load(tmp_path / "samples" / "000000.parquet")["kept"], torch.ones(1, 2))
    assert (tmp_path / "samples" / ".notes").read_text() == "mine"


def test_shards_are_written_again_only_to_widen(tmp_path):
    with Run(tmp_path) as run:
        run.add(Batch({"a": [1], "b": ["x"]}), metrics={})
        with (tmp_path / "samples" / "000000.parquet").open("rb") as first:
            for columns in ({"b": ["y"], "a": [None]}, {"a": [2]}):
                run.add(Batch(columns), metrics={})
            assert os.fstat(first.fileno()).st_nlink == 1


class Digits:
    def decode(self, ids, skip_special_tokens):
        return "".join(str(int(token)) for token in ids)


@pytest.mark.parametrize("tokenizer", [Digits(), None])
@pytest.mark.parametrize("order", [1, -1])
def test_a_decoded_response_is_stored_once(tmp_path, order, tokenizer):
    with tr.Rollout([tr.engines.Simulated(lambda *_: 2)], tokenizer=Digits()) as rollout:
        batch = rollout.generate([{"prompt_ids": [1], "response": "theirs"}])
    with Run(tmp_path) as run:
        run.add(batch.select(*batch.columns[::order]), metrics={}, tokenizer=tokenizer)
    [row] = pq.read_table(tmp_path / "samples").to_pylist()
    texts = {name: cell for name, cell in row.items() if name.endswith("response")}
    assert texts == {"response": "".join(map(str, row["response_ids"])), "prompt_response": "theirs"}


@pytest.mark.parametrize(
    ("tokenizer", "stored"), [(Digits(), {"response": "12"}), (None, {"prompt_response": "12"})]
)
def test_an_unmarked_response_is_the_models_only_if_its_tokens_say_so(tmp_path, tokenizer, stored):
    batch = Batch(
        {"response_ids": Ragged.from_list([[1, 2]]), "response": ["12"], "engine": [0]}, ids=["s0-0"]
    )
    with Run(tmp_path) as run:
        run.add(batch, metrics={}, tokenizer=tokenizer)
    [row] = pq.read_table(tmp_path / "samples").to_pylist()
    assert row == {"id": "s0-0", "response_ids": [1, 2], "engine": 0, **stored}
