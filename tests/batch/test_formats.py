import copy
import datetime
import json
import mmap
import pickle
import random
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from rows import DTYPES, assert_identical, batches, plain, random_tensor

from tailrace import Batch, FormatError, InputError, Ragged
from tailrace.batch import formats
from tailrace.batch.batch import parts_of, unchecked_batch

STORED = Path(__file__).parent / "stored"
SUFFIXES = ["batch", "json", "parquet"]
NAN, INF = float("nan"), float("inf")


def stored_batch():
    """What the files in stored/ hold. Neither they nor this may change: a new version adds files."""
    tokens = Ragged.from_list([[1, 2, 3], [], [4]])
    image = {"bytes": b"\x89PNG", "pixels": np.arange(4, dtype=np.uint8).reshape(2, 2)}
    columns = {
        "tokens": tokens,
        "logprobs": tokens.with_values(torch.tensor([-0.0, NAN, -INF, 0.1])),
        "pairs": Ragged.from_list([[torch.ones(2, 2), torch.zeros(1, 2)], [], [torch.ones(0, 2)]]),
        "reward": torch.tensor([0.5, 1, -2], dtype=torch.bfloat16),
        "id": [7, None, 9],
        "prompt": [[{"role": "user", "content": "é?"}], [], None],
        "image": [image, image, {}],
        "odd": [NAN, (2**70, {1: "one"}), torch.tensor([True])],
    }
    return Batch(columns, ids=["a", "b", "ü"], info={"logprobs": "raw", "limit": INF})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


def through_file(batch, path):
    batch.save(path)
    return Batch.load(path)


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@settings(max_examples=150)
@given(batches())
def test_round_trips(folder, batch):
    assert_identical(Batch.from_bytes(batch.to_bytes()), batch)
    assert_identical(Batch.from_json(json.dumps(strict_json(batch.to_json()))), batch)
    assert_identical(through_file(batch, folder / "a.parquet"), batch)
    assert_identical(pickle.loads(pickle.dumps(batch, 5)), batch)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_in_every_format(dtype, folder):
    values = random_tensor(dtype, (600, 2))
    batch = Batch({"ragged": Ragged(values, [0, 1, 600]), "tensor": values[:2], "cell": [values[0, 0], None]})
    for suffix in SUFFIXES:
        assert_identical(through_file(batch, folder / f"a.{suffix}"), batch)
    for protocol in (2, 4, 5):
        assert_identical(pickle.loads(pickle.dumps(batch, protocol)), batch)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_stored_files_open_for_good(suffix):
    assert_identical(Batch.load(STORED / f"version-1.{suffix}"), stored_batch())


def test_json_shows_numbers():
    values = strict_json(stored_batch().to_json())["columns"]["logprobs"]["values"]
    assert values == ["float32", [4], [-0.0, "NaN", "-Infinity", float(np.float32(0.1))]]


@pytest.mark.filterwarnings("error")
def test_bytes_are_read_in_place():
    data = stored_batch().to_bytes()
    with mmap.mmap(-1, len(data)) as memory:
        memory[:] = data
        for source in (data, memory):
            values = Batch.from_bytes(source)["tokens"].values
            assert np.shares_memory(values.numpy(), np.frombuffer(source, np.uint8))
        del values
    assert_identical(Batch.from_bytes(memoryview(b"x" + data)[1:]), stored_batch())


def test_pickle_sends_buffers_out_of_band_and_no_parent():
    big = torch.arange(100_000)
    part = Batch({"ragged": Ragged(big, range(100_001)), "tensor": big, "cell": [{"a": big[:2]}] * 100_000})[
        5:7
    ]
    assert max(len(pickle.dumps(part, 4)), len(pickle.dumps(part["ragged"])), len(part.to_bytes())) < 2500
    whole, buffers = Batch({"x": big}), []
    assert len(data := pickle.dumps(whole, 5, buffer_callback=buffers.append)) < 1000
    assert pickle.loads(data, buffers=buffers)["x"].data_ptr() == big.data_ptr()


def test_pickle_and_copy_keep_any_cell():
    batch = stored_batch().with_columns(other=[Fraction(1, 3), {1}, None])
    for clone in (pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch), copy.copy(batch)):
        assert_identical(clone, batch)
    assert copy.deepcopy(batch)["tokens"].values.data_ptr() != batch["tokens"].values.data_ptr()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("kind", [bytes, lambda data: np.frombuffer(data, np.uint8)], ids=["bytes", "array"])
@pytest.mark.parametrize("wrap", [lambda image: image, lambda image: [{"image": image}]])
def test_a_shared_cell_is_held_and_written_once(suffix, kind, wrap, folder):
    size = 2_000_000
    image = kind(random.Random(0).randbytes(size))
    batch = Batch({"images": [wrap(image)]}).repeat(16)
    loaded = through_file(batch, folder / f"a.{suffix}")
    assert loaded.equals(batch)
    assert size < max(batch.nbytes, loaded.nbytes, len(pickle.dumps(batch))) < 1.01 * size
    assert (folder / f"a.{suffix}").stat().st_size < 1.4 * size


def test_an_image_in_different_cells_is_written_once():
    image = bytes(100_000)
    batch = Batch({"images": [{"sample": row, "image": image} for row in range(16)]})
    assert len(batch.to_bytes()) < 105_000


def test_parquet_is_natural_for_pandas(folder):
    stored_batch().save(folder / "a.parquet")
    frame = pd.read_parquet(folder / "a.parquet")
    assert list(frame) == ["id", "tokens", "logprobs", "pairs", "reward", "id_", "prompt", "image", "odd"]
    assert list(frame["id"]) == ["a", "b", "ü"]
    assert [list(row) for row in frame["tokens"]] == [[1, 2, 3], [], [4]]
    assert list(frame["reward"]) == [0.5, 1, -2]
    assert list(frame["prompt"][0]) == [{"role": "user", "content": "é?"}]
    assert frame["id_"][2] == 9
    assert strict_json(frame["odd"][0]) == {"$float": "NaN"}


@pytest.mark.parametrize(
    ("cell", "stored"),
    [
        (datetime.date.min, "date32[day]"),
        (datetime.datetime.max, "timestamp[us]"),
        (datetime.time(1, 2, 3, 4), "time64[us]"),
        (datetime.timedelta(-1, 2, 3), "duration[us]"),
        (datetime.timedelta.max, "string"),
        (datetime.timedelta.min, "string"),
        (datetime.time(1, tzinfo=datetime.UTC), "string"),
        (datetime.datetime(2020, 1, 1, fold=1), "string"),
    ],
)
def test_parquet_holds_times_as_such_where_that_is_exact(folder, cell, stored):
    Batch({"when": [cell, None]}).save(folder / "a.parquet")
    assert str(pq.read_schema(folder / "a.parquet").field("when").type) == stored
    assert repr(list(Batch.load(folder / "a.parquet")["when"])) == repr([cell, None])


def test_parquet_with_several_row_groups(folder):
    stored_batch().save(folder / "a.parquet")
    pq.write_table(pq.read_table(folder / "a.parquet"), folder / "b.parquet", row_group_size=1)
    assert_identical(Batch.load(folder / "b.parquet"), stored_batch())


def nested(depth):
    return [nested(depth - 1)] if depth else b"leaf"


def holds_itself():
    cell = []
    cell.append(cell)
    return cell


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "cell", [object(), {"a": [Fraction(1)]}, np.zeros(1, "i4,i4"), nested(65), holds_itself()]
)
def test_an_unwritable_cell_names_its_column_and_spares_the_old_file(suffix, cell, tmp_path):
    path, good = tmp_path / "new folder" / f"a.{suffix}", Batch({"deep": [nested(64)]})
    good.save(path)
    with pytest.raises(InputError, match="column 'bad' cannot be written"):
        Batch({"bad": [cell]}).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert plain(Batch.load(path)["deep"]) == plain(good["deep"])


def test_a_newer_version_is_refused(folder):
    data = bytearray(stored_batch().to_bytes())
    data[8] = 2
    (folder / "new.batch").write_bytes(data)
    (folder / "new.json").write_text('{"version": 2, "other": []}')
    pq.write_table(pa.table({"a": [1]}, metadata={"tailrace": '{"version": 2}'}), folder / "new.parquet")
    for suffix in SUFFIXES:
        with pytest.raises(FormatError, match=rf"new\.{suffix}.*version 2.*upgrade"):
            Batch.load(folder / f"new.{suffix}")


def test_foreign_files_are_refused(folder):
    pq.write_table(pa.table({"a": [1]}), folder / "other.parquet")
    (folder / "other.pickle").write_bytes(pickle.dumps(stored_batch()))
    with pytest.raises(FormatError, match=r"Batch\.save did not write it"):
        Batch.load(folder / "other.parquet")
    with pytest.raises(FormatError, match="the start is"):
        Batch.load(folder / "other.pickle")


def test_every_truncation_and_every_damaged_byte_is_noticed():
    data = Batch({"x": torch.arange(600).view(1, 600), "cell": ["a"]}).to_bytes()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]):
            with pytest.raises(FormatError):
                Batch.from_bytes(damaged)


def places(tree):
    for key in range(len(tree)) if isinstance(tree, list) else tree if isinstance(tree, dict) else ():
        yield tree, key
        yield from places(tree[key])


def use_or_refuse(read, *arguments):
    """Whether the input was refused. One that is accepted must be a working batch."""
    try:
        batch = read(*arguments)
    except FormatError:
        return True
    assert Batch.from_bytes(batch[::-1].to_bytes())[::-1].equals(batch), repr(batch)
    return False


def from_buffers(header, buffers):
    """Below the checksum, which would refuse every change before the description was read."""
    with formats.reading("these buffers"):
        return unchecked_batch(*formats._build(header, buffers))


@pytest.mark.parametrize("form", ["buffers", "json"])
def test_fuzzed_descriptions(form):
    buffers = []
    header = formats.to_json(parts_of(stored_batch()), buffers)
    text = header if form == "buffers" else stored_batch().to_json()
    odd = [
        -1,
        0,
        1,
        2**40,
        2**63,
        10**30,
        0.5,
        None,
        True,
        "",
        "bool",
        "tokens",
        [],
        {},
        [2**40, 0],
        [2**47] * 3,
    ]
    odd += [holder[key] for holder, key in places(json.loads(text))]
    chance, refused = random.Random(0), 0
    for _ in range(1500):
        tree, data = json.loads(text), [bytearray(buffer) for buffer in buffers]
        if form == "buffers" and chance.random() < 0.4:
            buffer = chance.choice(data)
            buffer[chance.randrange(len(buffer))] = chance.randrange(256)
        else:
            holder, key = chance.choice(list(places(tree)))
            holder[key] = chance.choice(odd)
        refused += use_or_refuse(from_buffers, json.dumps(tree).encode(), data)
    assert 750 < refused < 1500


def test_fuzzed_parquet(folder):
    data, chance, refused = (STORED / "version-1.parquet").read_bytes(), random.Random(0), 0
    for _ in range(400):
        at = chance.randrange(len(data))
        rest = bytes([chance.randrange(256)]) + data[at + 1 :] if chance.random() < 0.9 else b""
        (folder / "fuzzed").write_bytes(data[:at] + rest)
        refused += use_or_refuse(Batch.load, folder / "fuzzed")
    assert refused > 100


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("[" * 100 + "]" * 100, "nested more than 64"),
        ("[" * 100_000 + "]" * 100_000, "recursion"),
        ('{"$tensor": ["int64", [1000000, 1000000], ""]}', "needs 8000000000000 bytes, but 0 are there"),
        ('{"$array": ["|O8", [1], "AAAAAAAAAAA="]}', "malformed"),
        ('{"$array": ["<U0", [1000000000000], ""]}', "cannot read"),
        ('{"$pickle": "gAR9Lg=="}', "unknown"),
    ],
    ids=range(6),
)
def test_claims_that_cannot_hold(cell, message):
    with pytest.raises(FormatError, match=message):
        Batch.from_json(Batch({"a": ["here"]}).to_json().replace('"here"', cell))
