"""The ids of a batch's rows. They are packed as UTF-8, since a Python string costs some 60 bytes more."""

import os
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import overload

import numpy as np
import torch

from tailrace._checks import some
from tailrace.batch.indices import Ints, has_repeats, is_one_index, offsets_of
from tailrace.batch.ragged import Ragged, take_rows, unchecked_ragged
from tailrace.batch.tensors import from_raw
from tailrace.errors import InputError

_LETTERS = b"0123456789abcdefghjkmnpqrstvwxyz" * 8  # a letter for each value of a random byte
# Made-up ids say so themselves, since a flag beside them would be lost in files and in other frameworks.
_MARK = "noid7q"
_MADE_UP_LENGTH = len(_MARK) + 20  # 100 random bits
_MADE_UP = re.compile(rf"{_MARK}[0-9a-z]{{20}}(#[0-9]+)*")
_HASHED_BYTES = 128
# A rollout's ids: `s3-0` from `stream`, `g3-0` from `generate`, and `s3-0.1` for an episode's second chain.
_is_sampled = re.compile(r"[sg][0-9]+-[0-9]+([.#][0-9]+)*").fullmatch
_HINT = "Rollouts number their groups alike: give each its own range with Rollout(first_group=...)"


class Ids(Sequence[str]):
    """A read-only sequence of unique strings. It equals a list or a tuple of the same strings."""

    __slots__ = ("_lineage", "packed")

    def __init__(self, packed: Ragged) -> None:
        self.packed = packed
        self._lineage = ""

    @staticmethod
    def of(ids: Iterable[str]) -> "Ids":
        if isinstance(ids, Ids):
            return ids
        if isinstance(ids, str | bytes | set | frozenset) or not isinstance(ids, Iterable):
            raise InputError(f"ids must be a sequence of strings, not {reprlib.repr(ids)}")
        ids = list(ids)
        try:
            text = "".join(ids)
            data = bytearray(text, "utf-8")
        except TypeError:
            wrong = next(id for id in ids if not isinstance(id, str))
            raise InputError(f"ids must be strings, not {reprlib.repr(wrong)}") from None
        except UnicodeEncodeError as error:
            raise InputError(f"ids must be valid Unicode: {error}") from None
        sizes = map(len, ids if text.isascii() else map(str.encode, ids))
        return Ids.unchecked(data, offsets_of(np.fromiter(sizes, np.int64, len(ids)))).checked()

    @staticmethod
    def from_utf8(packed: Ragged) -> "Ids":
        """Ids from packed bytes that were read from a file or a message, checked."""
        if packed.dtype != torch.uint8 or packed.values.ndim != 1 or packed.counts is not None:
            raise InputError(f"ids must be bytes, not {packed!r}")
        ids = Ids(packed)
        return ids.checked() if packed.values.numpy().max(initial=0) < 128 else Ids.of(list(ids))

    @staticmethod
    def made_up(count: int) -> "Ids":
        """Random ids, from the system's source, which neither a seed nor a fork repeats."""
        data = bytearray(os.urandom(count * _MADE_UP_LENGTH)).translate(_LETTERS)
        for at, letter in enumerate(_MARK.encode()):
            data[at::_MADE_UP_LENGTH] = bytes([letter]) * count
        return Ids.unchecked(data, np.arange(count + 1, dtype=np.int64) * _MADE_UP_LENGTH)

    @staticmethod
    def unchecked(data: bytearray, offsets: Ints) -> "Ids":
        values = from_raw(np.frombuffer(data, np.uint8), torch.uint8, [len(data)])
        return Ids(unchecked_ragged(values, offsets))

    @property
    def anonymous(self) -> bool:
        """Whether every id was made up, for a Batch that was built without `ids=`, or names a copy of such a row."""
        return all(map(_MADE_UP.fullmatch, self))

    def lineage(self) -> str:
        """A random name for this very object. A batch and its `with_columns` share it; equal ids do not."""
        self._lineage = self._lineage or os.urandom(8).hex()
        return self._lineage

    def checked(self) -> "Ids":
        """Refuse repeated ids. Strings are made only for a few rows, or where two hashes meet."""
        if len(self) < 256 or has_repeats(self._hashes()):
            ids = list(self)
            if len(set(ids)) < len(ids):
                repeated = [id for id, count in Counter(ids).items() if count > 1]
                hint = f". {_HINT}" if any(map(_is_sampled, repeated)) else ""
                raise InputError(f"ids must be unique, but these repeat: {some(repeated)}{hint}")
        return self

    def _hashes(self) -> Ints:
        """A hash of each id's first bytes, computed in numpy. Ids whose hashes agree are then compared in full.

        This makes no Python strings: for 65,536 ids a join takes a tenth of a dict's time, and `checked` less still.
        """
        starts, sizes = self.packed.offsets[:-1], self.packed.lengths
        data = np.concatenate([self.packed.values.numpy(), np.zeros(_HASHED_BYTES, np.uint8)])
        words = np.ndarray(len(data) - 7, "<u8", data.data, strides=(1,))  # word i is the bytes i to i + 7
        masks = np.array([256**size - 1 for size in range(9)], np.uint64)
        hashes = sizes.astype(np.uint64)
        for at in range(0, min(sizes.max(initial=0), _HASHED_BYTES), 8):
            hashes *= np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> np.uint64(32)
            hashes ^= words[starts + at] & masks.take(sizes - at, mode="clip")
        return hashes.view(np.int64)

    def take(self, rows: Ints) -> "Ids":
        """The ids of `rows`. The copies of a row that is taken several times are `id#0`, `id#1` and so on."""
        taken = Ids(take_rows(self.packed, rows))
        if not has_repeats(rows):
            return taken
        ordered = np.sort(rows)
        firsts = np.searchsorted(ordered, rows)
        copies = np.argsort(np.argsort(rows, kind="stable")) - firsts
        alone = np.searchsorted(ordered, rows, side="right") - firsts == 1
        names = list(zip(taken, copies.tolist(), alone.tolist(), strict=True))
        try:
            return Ids.of([id if once else f"{id}#{copy}" for id, copy, once in names])
        except InputError:  # another row has a copy's name already; numbering every row cannot clash
            return Ids.of([f"{id}#{copy}" for id, copy, _ in names])

    def rows_of(self, wanted: "Ids") -> Ints:
        """Where each of `wanted` is. Both must have the same ids, in any order."""
        if len(self) == len(wanted):
            guess = np.empty(len(self), np.int64)
            guess[Ids._hashes(wanted).argsort()] = self._hashes().argsort()
            if take_rows(self.packed, guess).equals(wanted.packed):
                return guess
        rows = dict(zip(self, range(len(self)), strict=True))
        found = [rows.pop(id, -1) for id in wanted]
        if rows or -1 in found:
            missing = [id for id, row in zip(wanted, found, strict=True) if row < 0]
            sides = (("first", missing), ("second", list(rows)))
            odd = "; ".join(f"only the {side} has {some(ids)}" for side, ids in sides if ids)
            raise InputError(f"joined batches must have the same ids, but {odd}")
        return np.array(found, np.int64)

    def __len__(self) -> int:
        return len(self.packed)

    @overload
    def __getitem__(self, key: int) -> str: ...
    @overload
    def __getitem__(self, key: slice) -> "Ids": ...
    def __getitem__(self, key: int | slice) -> "str | Ids":
        if isinstance(key, slice):
            return Ids(self.packed[key])
        if not is_one_index(key):
            shown = reprlib.repr(key)
            raise InputError(f"ids take a row number or a slice, not {shown}: use batch[rows].ids")
        return bytes(self.packed[key].numpy()).decode()

    def __iter__(self) -> Iterator[str]:
        data = self.packed.values.numpy().tobytes()
        return (data[start:stop].decode() for start, stop in pairwise(self.packed.offsets.tolist()))

    def index(self, value: object, start: int = 0, stop: int | None = None) -> int:
        return list[object](self).index(value, start, len(self) if stop is None else stop)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Ids):
            return self.packed.equals(other.packed)
        return list(self) == list(other) if isinstance(other, list | tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"Ids([{some(self)}])"

    def __reduce__(self) -> tuple[object, ...]:
        return Ids, (self.packed,)


def sampling_calls(ids: Ids) -> str:
    """For each row `s` (from `stream`), `g` (from `generate`) or a space. Empty if no row is a rollout's."""
    if not set(b"sg") & _first_bytes(ids):
        return ""
    letters = "".join(id[0] if _is_sampled(id) else " " for id in ids)
    return "" if letters.isspace() else letters


def check_groups(ids: Ids, groups: Ragged | torch.Tensor | list[object]) -> None:
    """Refuse a group that has rows of both `stream` and `generate`, which one rollout never makes."""
    if not set(b"sg") <= _first_bytes(ids):
        return
    firsts: dict[str, str] = {}
    for id, group in zip(ids, groups if isinstance(groups, list) else groups.tolist(), strict=True):
        if _is_sampled(id) and (first := firsts.setdefault(repr(group), id))[0] != id[0]:
            rows = f"rows {first!r} and {id!r}"
            raise InputError(f"{rows} are of different rollouts, and would merge in group {group!r}. {_HINT}")


def _first_bytes(ids: Ids) -> set[int]:
    """The bytes that ids start with, found without making strings."""
    data = ids.packed.values.numpy()
    firsts = data.take(ids.packed.offsets[:-1], mode="clip") if len(data) else data
    return set(np.flatnonzero(np.bincount(firsts)).tolist())
