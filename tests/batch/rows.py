"""Strategies for batches, and a plain model of one: a list of (id, {column: value}) in Python values."""

import struct
from itertools import pairwise

import numpy as np
import torch
from hypothesis import strategies as st

from tailrace import Batch, Ragged

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)}, key=str
)


def plain(value):
    """A value that == compares by type and bits, made without the code under test."""
    if isinstance(value, torch.Tensor):
        integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(value.itemsize, torch.int64)
        return "tensor", value.dtype, tuple(value.shape), value.detach().unsqueeze(-1).view(integer).tolist()
    if isinstance(value, np.ndarray | np.generic):
        data = plain(value.tolist()) if value.dtype == object else value.tobytes()
        return type(value), value.dtype, value.shape, data
    if isinstance(value, dict):
        return dict, [(plain(key), plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return type(value), struct.pack("d", value) if isinstance(value, float) else repr(value)


def model(batch):
    return [
        (id, {name: plain(batch[name][row]) for name in batch.columns}) for row, id in enumerate(batch.ids)
    ]


def schema(batch):
    """What must survive even with no rows."""
    values = {name: column.values if isinstance(column, Ragged) else column for name, column in batch.items()}
    return [
        (name, type(column), getattr(column, "counts", None) is None)
        + (() if isinstance(column, list) else (column.dtype, values[name].shape[1:]))
        for name, column in batch.items()
    ]


def assert_identical(one, other):
    assert (model(one), schema(one), plain(one.info)) == (model(other), schema(other), plain(other.info))
    assert one.equals(other)


def random_tensor(dtype, shape, seed=0):
    """Every bit pattern can occur, NaNs with a payload too."""
    size = int(np.prod(shape)) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    raw = np.random.default_rng(seed).integers(0, 2 if dtype == torch.bool else 256, size, np.uint8)
    return torch.from_numpy(raw).view(dtype).view(shape)


seeds = st.integers(0, 1000)
dtypes = st.sampled_from([torch.int64, torch.float32, torch.bool, torch.bfloat16, torch.float8_e4m3fn])
trailing = st.sampled_from([(), (), (), (1,), (4,), (2, 3), (0,)])
texts = st.text(max_size=4) | st.sampled_from(["$int", "NaN", "\ud83d\ude00", "a\0", "long é" * 50])
arrays = st.builds(
    lambda dtype, shape: np.arange(int(np.prod(shape))).reshape(shape).astype(dtype).T,
    st.sampled_from(["i8", ">f4", "?", "U3", "S2", "M8[ns]", "c8", "O"]),
    trailing,
)
leaves = st.one_of(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    st.binary(max_size=4) | arrays | st.builds(random_tensor, dtypes, trailing, seeds),
    st.sampled_from([np.float32(1.5), np.float64("nan"), np.str_("a"), np.str_(""), 2**64, -(2**63), 1j]),
    st.dates() | st.datetimes() | st.timedeltas() | st.decimals(allow_nan=False) | st.uuids(),
)
cells = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(texts | st.integers(), inner, max_size=2)
    ),
    max_leaves=4,
)
# Uniform columns, or nearly so: those that Parquet holds natively, and their near misses.
cell_kinds = st.sampled_from(
    [
        cells,
        cells,
        texts,
        st.none() | st.integers(),
        st.none() | st.floats(),
        st.none() | st.lists(st.none() | st.fixed_dictionaries({"role": texts, "n": st.none()}), max_size=2),
        st.dictionaries(st.sampled_from("ab"), st.none() | st.booleans()),
    ]
)


def counts(size):
    return st.lists(st.integers(0, 3), min_size=size, max_size=size)


@st.composite
def raggeds(draw, size, nested=None):
    groups = draw(counts(size)) if (draw(st.booleans()) if nested is None else nested) else None
    lengths = draw(counts(size if groups is None else sum(groups)))
    values = random_tensor(draw(dtypes), (sum(lengths), *draw(trailing)), draw(seeds))
    flat = Ragged.from_lengths(values, lengths)
    return flat if groups is None else Ragged.from_lengths(flat, groups)


@st.composite
def columns(draw, size):
    kind = draw(st.sampled_from(["ragged", "tensor", "cells"]))
    if kind == "ragged":
        return draw(raggeds(size))
    if kind == "tensor":
        step = draw(st.integers(1, 2))
        return random_tensor(draw(dtypes), (size * step, *draw(trailing)), draw(seeds))[::step]
    values = draw(st.lists(draw(cell_kinds), min_size=size, max_size=size))
    return [values[row // 2] for row in range(size)] if draw(st.booleans()) else values


@st.composite
def batches(draw):
    size = draw(st.integers(0, 5))
    names = draw(st.lists(st.sampled_from(["a", "b", "id", "id_", "", "x.y é"]), unique=True, max_size=4))
    ids = draw(st.lists(st.text("a#01é\0", max_size=3), min_size=size, max_size=size, unique=True))
    info = draw(st.dictionaries(texts, cells, max_size=1))
    return Batch({name: draw(columns(size)) for name in names}, ids=ids, info=info)


@st.composite
def sizes(draw, total):
    return [
        b - a for a, b in pairwise([0, *sorted(draw(st.lists(st.integers(0, total), max_size=3))), total])
    ]
