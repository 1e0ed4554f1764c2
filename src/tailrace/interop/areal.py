"""AReaL's SequenceSample and its companions, built on `Batch` and `plan`. AReaL itself is not needed.

A sample has AReaL's plain fields. Every operation that moves rows reads them as a batch and writes them back.
"""

import operator
import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import Any, SupportsIndex, TypeVar

import numpy as np
import torch
from torch import Tensor

from tailrace._checks import whole_number
from tailrace._dynamic import Cell, Json
from tailrace.balance import plan
from tailrace.batch import Batch, Ragged
from tailrace.batch.cells import as_dtype
from tailrace.batch.columns import Info
from tailrace.batch.indices import Integers, Ints, as_ints
from tailrace.errors import InputError
from tailrace.interop._foreign import Seqlens, from_seqlens, to_seqlens

__all__ = ["MicroBatchSpec", "SequenceSample", "SequenceSplitSpec", "flat2d"]

_T = TypeVar("_T")

# The keys whose lengths `from_default` knows: a value for each sequence, token or predicted token.
_PER_SEQUENCE = "base_scores greedy_rewards greedy_seq_no_eos_mask loss_mask rewards seq_no_eos_mask task_ids"
_PER_TOKEN = (
    "greedy_packed_input_ids greedy_prompt_mask input_ids logits_mask packed_input_ids packed_logits_mask "
    "packed_prompts packed_seq prompt_mask seq values"
)
_PER_PREDICTION = (
    "advantages kl_rewards logprobs old_logp packed_logprobs packed_ref_logprobs ppo_loss_mask prox_logp "
    "ref_logp ref_logprobs returns"
)
_METADATA = "metadata."  # keeps metadata apart from a key of the same name
_VALIDATING = ContextVar("validating", default=True)


def flat2d(lists: Iterable[Iterable[_T]]) -> list[_T]:
    """The items of all the lists, in one."""
    return list(chain.from_iterable(lists))


@dataclass
class MicroBatchSpec:
    """At least `n_mbs` micro-batches, of at most `max_tokens_per_mb` tokens each."""

    n_mbs: int = 1
    max_tokens_per_mb: int | None = 10**12

    @classmethod
    def new(cls, mb_spec: "MicroBatchSpec", **changes: Any) -> "MicroBatchSpec":
        """A copy of `mb_spec` with these fields changed."""
        return cls(**{"n_mbs": mb_spec.n_mbs, "max_tokens_per_mb": mb_spec.max_tokens_per_mb, **changes})


@dataclass
class SequenceSplitSpec:
    """Consecutive runs of rows, by their (start, stop) or by their sizes. Either one fills in the other."""

    partitions: list[tuple[int, int]] | None = None
    sizes: list[int] | None = None

    def __post_init__(self) -> None:
        if self.sizes is None and self.partitions is None:
            raise InputError("a SequenceSplitSpec needs partitions or sizes")
        given = [(start, stop) for start, stop in self.partitions or ()]
        sizes = [stop - start for start, stop in given] if self.sizes is None else self.sizes
        self.sizes = [whole_number("a partition's size", size, 0) for size in sizes]
        runs = list(pairwise(accumulate(self.sizes, initial=0)))
        if self.partitions is not None and given != runs:
            raise InputError(f"partitions of the sizes {self.sizes} must be {runs}, not {given}")
        self.partitions = runs


@dataclass
class SequenceSample:
    """`data[key]` packs the sequences of all rows, and `seqlens[key][row]` lists a row's lengths.

    `data`, or any of its values, may be None. `metadata` has a list with a cell for each row.
    """

    keys: set[str]
    trailing_shapes: dict[str, tuple[int, ...] | None]
    dtypes: dict[str, torch.dtype | None]
    ids: list[str]
    seqlens: dict[str, list[list[int]]]
    data: dict[str, Tensor | None] | None = None
    metadata: dict[str, list[Cell]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.keys, self.ids = set(self.keys), [str(id) for id in self.ids]
        self.metadata = _editable(self.metadata)
        self.trailing_shapes = {
            key: None if shape is None else tuple(shape) for key, shape in self.trailing_shapes.items()
        }
        self.seqlens = {key: _lengths(key, rows) for key, rows in self.seqlens.items()}
        if _VALIDATING.get():
            self._validate()

    @classmethod
    @contextmanager
    def disable_validation(cls) -> Iterator[None]:
        """Inside the block, this thread or task builds samples without checking that their fields agree."""
        token = _VALIDATING.set(False)
        try:
            yield
        finally:
            _VALIDATING.reset(token)

    def _validate(self) -> None:
        for name in ("trailing_shapes", "dtypes", "seqlens", "data"):
            if (given := getattr(self, name)) is not None and set(given) != self.keys:
                raise InputError(f"{name} must have the keys {sorted(self.keys)}, not {sorted(given)}")
        for key, values in (self.data or {}).items():
            wanted = self.dtypes[key], self.trailing_shapes[key]
            if isinstance(values, Tensor) and (found := (values.dtype, tuple(values.shape[1:]))) != wanted:
                raise InputError(f"data[{key!r}] has the dtype and trailing shape {found}, not {wanted}")
        self._batch()

    @classmethod
    def from_default(
        cls,
        seqlens: Sequence[SupportsIndex | list[int]],
        ids: Sequence[Hashable],
        data: Mapping[str, Tensor | None],
        metadata: Mapping[str, list[Cell]] | None = None,
    ) -> "SequenceSample":
        """A sample of one sequence in each row, whose keys have AReaL's usual names."""
        rows = _lengths("the sample", [row if isinstance(row, list) else [row] for row in seqlens])
        if any(len(row) != 1 for row in rows):
            raise InputError(f"from_default needs one length for each row, not {reprlib.repr(seqlens)}")
        lengths = {}
        for key in data:
            single, fewer = key in _PER_SEQUENCE.split(), key in _PER_PREDICTION.split()
            if not (single or fewer or key in _PER_TOKEN.split()):
                raise InputError(f"from_default does not know the lengths of {key!r}: use SequenceSample()")
            lengths[key] = [[1 if single else length - fewer] for (length,) in rows]
        return cls._of(ids, lengths, data, dict(metadata or {}))

    @classmethod
    def from_batch(cls, batch: Batch) -> "SequenceSample":
        """Lists of cells become metadata, and a tensor column a sequence of length 1 in each row."""
        ragged = {
            name: column if isinstance(column, Ragged) else Ragged(column, np.arange(len(batch) + 1))
            for name, column in batch.items()
            if not isinstance(column, list)
        }
        lengths = {name: to_seqlens(column) for name, column in ragged.items()}
        data = {name: column.values for name, column in ragged.items()}
        return cls._of(batch.ids, lengths, data, dict(batch.drop(*ragged).items()))

    def to_batch(self) -> Batch:
        """The keys that have data, each row a list of sequences, and the metadata."""
        absent = [key for key in self.keys if self._values(key) is None]
        return self._batch().drop(*absent).rename({_METADATA + name: name for name in self.metadata})

    @property
    def bs(self) -> int:
        return len(self.ids)

    @classmethod
    def gather(
        cls, samples: Sequence["SequenceSample"], keys: Iterable[str] | None = None
    ) -> "SequenceSample":
        """The rows of all samples, with `keys` or else the keys of the first."""
        if not samples:
            raise InputError("gather needs at least one sample")
        keys = set(samples[0].keys if keys is None else keys)
        selected = [sample.select(keys) for sample in samples]
        for key in keys:
            if len({sample._values(key) is None for sample in selected}) > 1:
                raise InputError(f"only some of the samples have data for {key!r}")
        return selected[0]._with_rows(Batch.concat(sample._batch() for sample in selected))

    def split_with_spec(self, spec: SequenceSplitSpec) -> list["SequenceSample"]:
        """A sample for each of the runs of rows in `spec`."""
        return [self._with_rows(part) for part in self._batch().split(spec.sizes or [])]

    def unpack(self) -> list["SequenceSample"]:
        """A sample for each row."""
        return self.split_with_spec(SequenceSplitSpec(sizes=[1] * self.bs))

    def split(self, mb_spec: MicroBatchSpec) -> tuple[list["SequenceSample"], list[int], Ints]:
        """`split_with_lengths`, by the key that has the most tokens."""
        lengths = [list(map(sum, self.seqlens[key])) for key in sorted(self.keys)]
        return self.split_with_lengths(mb_spec, max(lengths, key=sum, default=[0] * self.bs))

    def split_with_lengths(
        self, mb_spec: MicroBatchSpec, lens: Sequence[int]
    ) -> tuple[list["SequenceSample"], list[int], Ints]:
        """Even micro-batches, the rows in their order (forward indices), and the way back (backward ones)."""
        if whole_number("n_mbs", mb_spec.n_mbs, 1) > self.bs:
            raise InputError(f"{self.bs} rows cannot fill n_mbs={mb_spec.n_mbs} micro-batches")
        steps = plan(lens, max_tokens=mb_spec.max_tokens_per_mb, min_steps=mb_spec.n_mbs)
        parts = [self._with_rows(part) for part in self._batch().cut(steps, 0)]
        return parts, steps.order.tolist(), steps.inverse.copy()

    @staticmethod
    def reorder(sample: "SequenceSample", indices: Integers) -> "SequenceSample":
        """The rows in the order of `indices`, which lists each once."""
        return sample._with_rows(sample._batch().take(_permutation("indices", indices, sample.bs)))

    @staticmethod
    def reorder_output(
        x: Tensor, expected_seqlens: Seqlens, forward_indices: Integers, backward_indices: Integers
    ) -> Tensor:
        """The packed outputs of `split`'s micro-batches in the original order, which the lengths are in."""
        lengths = np.array([sum(row) for row in _lengths("the output", expected_seqlens)], np.int64)
        forward = _permutation("forward_indices", forward_indices, len(lengths))
        backward = _permutation("backward_indices", backward_indices, len(lengths))
        return Ragged.from_lengths(x, lengths[forward]).take(backward).values

    def select(self, keys: Iterable[str]) -> "SequenceSample":
        """Only these keys, with all the metadata."""
        keys = set(keys)
        if unknown := keys - self.keys:
            raise KeyError(f"there are no keys {sorted(unknown)}; the keys are {sorted(self.keys)}")
        return self._with_keys({key: key for key in keys})

    def meta(self) -> "SequenceSample":
        """The sample without its data."""
        sample = self.select(self.keys)
        sample.data = None
        return sample

    # These edit the sample in place, since AReaL's callers rely on that.

    def update_(self, other: "SequenceSample") -> None:
        """Add or replace the keys and metadata of `other`, which has the same ids in any order."""
        if other.ids != self.ids:
            other = other._with_rows(Batch(ids=self.ids).join(other._batch()))
        self.keys = self.keys | other.keys
        for name in ("trailing_shapes", "dtypes", "seqlens", "metadata"):
            setattr(self, name, getattr(self, name) | getattr(other, name))
        if self.data is not None:
            self.data = self.data | {key: other._values(key) for key in other.keys}

    def remap_keys_(self, remap: Mapping[str, str]) -> None:
        """Rename keys, given as old name to new name."""
        names = {remap.get(key, key): key for key in self.keys}
        if len(names) < len(self.keys):
            raise InputError(f"remapping {remap} would give two of the keys {sorted(self.keys)} one name")
        vars(self).update(vars(self._with_keys(names)))

    def to_device(self, device: torch.device | str | int) -> "SequenceSample":
        if self.data is not None:
            self.data = {key: None if data is None else data.to(device) for key, data in self.data.items()}
        return self

    def cpu(self) -> "SequenceSample":
        return self.to_device("cpu")

    def cuda(self) -> "SequenceSample":
        return self.to_device("cuda")

    def as_json_compatible(self) -> dict[str, Json]:
        """The fields as AReaL writes them, but for NaN and infinities: JSON has none, so they are strings."""
        return vars(self) | {
            "keys": sorted(self.keys),
            "dtypes": {key: dtype and str(dtype) for key, dtype in self.dtypes.items()},
            "data": self.data and {key: _numbers(values) for key, values in self.data.items()},
        }

    @classmethod
    def from_json_compatible(cls, data: Mapping[str, Json]) -> "SequenceSample":
        """Read what `as_json_compatible` wrote, here or in AReaL."""
        dtypes = {key: name and as_dtype(name.removeprefix("torch.")) for key, name in data["dtypes"].items()}
        values = data["data"] and {
            key: _tensor(numbers, dtypes[key], data["trailing_shapes"][key])
            for key, numbers in data["data"].items()
        }
        return cls(**{**data, "dtypes": dtypes, "data": values})

    @classmethod
    def _of(
        cls, ids: Any, seqlens: dict[str, list[list[int]]], data: Mapping[str, Tensor | None], metadata: Info
    ) -> "SequenceSample":
        shapes = {key: None if values is None else tuple(values.shape[1:]) for key, values in data.items()}
        dtypes = {key: None if values is None else values.dtype for key, values in data.items()}
        return cls(set(data), shapes, dtypes, ids, seqlens, dict(data), metadata)

    def _values(self, key: str) -> Tensor | None:
        return None if self.data is None else self.data[key]

    def _batch(self) -> Batch:
        columns: dict[str, object] = {}
        for key in sorted(self.keys):
            values = self._values(key)
            if values is None:  # values of no width let the lengths move like any others
                values = torch.empty(max(sum(map(sum, self.seqlens[key])), 0), 0)
            try:
                columns[key] = from_seqlens(values, self.seqlens[key])
            except InputError as error:
                raise InputError(f"key {key!r}: {error}") from None
        return Batch(columns | {_METADATA + key: cells for key, cells in self.metadata.items()}, ids=self.ids)

    def _with_keys(self, names: Mapping[str, str]) -> "SequenceSample":
        """A sample with containers of its own, whose key `new` is this one's `names[new]`."""
        sample = copy(self)
        sample.keys, sample.metadata = set(names), dict(self.metadata)
        for name in ("trailing_shapes", "dtypes", "seqlens", "data"):
            if (entries := getattr(self, name)) is not None:
                setattr(sample, name, {new: entries[old] for new, old in names.items()})
        return sample

    def _with_rows(self, batch: Batch) -> "SequenceSample":
        """This sample's keys over the rows of `batch`, which came from `_batch`."""
        sample = self.select(self.keys)
        sample.ids = list(batch.ids)
        sample.seqlens = {key: to_seqlens(batch[key]) for key in self.keys}
        sample.metadata = _editable({key: batch[_METADATA + key] for key in self.metadata})
        if self.data is not None:
            sample.data = {key: None if old is None else batch[key].values for key, old in self.data.items()}
        return sample


def _editable(metadata: Mapping[str, Cell]) -> dict[str, list[Cell]]:
    """A batch's lists of cells are read-only, and AReaL's callers edit metadata in place."""
    return {key: list(cells) if isinstance(cells, list) else cells for key, cells in metadata.items()}


def _lengths(key: str, rows: Any) -> list[list[int]]:
    try:
        return [[operator.index(length) for length in row] for row in rows]
    except TypeError:
        shown = reprlib.repr(rows)
        raise InputError(f"the seqlens of {key} must be lists of integers, not {shown}") from None


def _permutation(name: str, indices: object, rows: int) -> Ints:
    order = as_ints(name, indices)
    if not np.array_equal(np.sort(order), np.arange(rows)):
        raise InputError(f"{name} must list each of the {rows} rows once, not {reprlib.repr(order.tolist())}")
    return order


def _numbers(values: Tensor | None) -> Json:
    if values is None or not values.is_floating_point():
        return None if values is None else values.tolist()
    wide = values.detach().cpu().double().numpy()
    numbers, odd = wide.astype(object), ~np.isfinite(wide)
    numbers[odd] = [str(number) for number in wide[odd]]
    return numbers.tolist()


def _tensor(numbers: Json, dtype: torch.dtype, trailing: Sequence[int]) -> Tensor | None:
    if numbers is None:
        return None
    values = np.array(numbers, np.float64) if dtype.is_floating_point else numbers
    return torch.tensor(values, dtype=dtype).reshape(len(numbers), *trailing)
