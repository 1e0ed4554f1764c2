"""The rows of one partition, and where their columns are. A row has a slot, which a later row may reuse."""

from collections.abc import Iterable, Sequence

import numpy as np

from tailrace._checks import some
from tailrace.errors import InputError
from tailrace.store.messages import CHUNK, Group, Ints, Kind
from tailrace.store.samples import Samples


class Table:
    def __init__(self, name: str) -> None:
        self.name = name
        self.slots: dict[str, int] = {}  # in the order of arrival
        self.ids: list[str] = []
        self.groups: dict[int, Group] = {}
        self.samples = Samples()
        self.kinds: dict[str, Kind] = {}  # as last written
        self.places: Ints = np.zeros((0, 0, 4), np.int64)  # slots x columns x place
        self._numbers: dict[str, int] = {}  # each column's index in `places`
        self._free: list[int] = []

    def find(self, ids: list[str]) -> list[int]:
        try:
            return list(map(self.slots.__getitem__, ids))
        except KeyError:
            missing = some([id for id in ids if id not in self.slots])
        raise InputError(f"partition {self.name!r} has no rows {missing}: they were freed, or never put")

    def add(self, ids: list[str]) -> list[int]:
        slots = [self._free.pop() for _ in range(min(len(ids), len(self._free)))]
        for slot, id in zip(slots, ids, strict=False):
            self.ids[slot] = id
        fresh = ids[len(slots) :]
        slots += range(len(self.ids), len(self.ids) + len(fresh))
        self.ids += fresh
        self.slots.update(zip(ids, slots, strict=True))
        if len(self.ids) > len(self.places):
            self._grow(max(len(self.ids), 2 * len(self.places)))
        return slots

    def remove(self, slots: list[int]) -> Ints:
        """Forget these rows, and return the places that they had."""
        for slot in slots:
            del self.slots[self.ids[slot]]
            self.groups.pop(slot, None)
            self.samples.forget(self.ids[slot])
            self.ids[slot] = ""
        self._free += reversed(slots)
        rows = np.array(slots, np.int64)
        old = self.places[rows]
        self.places[rows] = 0
        return old

    def describe(self, kinds: dict[str, Kind]) -> None:
        self.kinds.update(kinds)
        if len(self.kinds) > len(self._numbers):
            self._numbers = {name: number for number, name in enumerate(self.kinds)}
            self._grow(len(self.places))

    def read(self, slots: Sequence[int], columns: Iterable[str]) -> Ints:
        """Rows x columns x place. A column that a row lacks is all zeros."""
        numbers = [self._numbers.get(name, -1) for name in columns]
        rows = self.places.take(np.array(slots, np.int64), axis=0)
        if numbers == list(range(len(self._numbers))):
            return rows
        if -1 in numbers:  # an unknown column reads a last column of zeros
            rows = np.concatenate([rows, np.zeros((len(rows), 1, 4), np.int64)], axis=1)
        return rows.take(numbers, axis=1)

    def write(self, slots: Sequence[int], columns: Iterable[str], places: Ints) -> None:
        rows, numbers = np.array(slots, np.int64), [self._numbers[name] for name in columns]
        if numbers == list(range(len(self._numbers))):
            self.places[rows] = places
        elif numbers:
            self.places[rows[:, None], numbers] = places

    def having(self, slots: Sequence[int], columns: Iterable[str]) -> list[int]:
        whole = np.flatnonzero(self.read(slots, columns)[..., CHUNK].all(axis=1))
        return [slots[row] for row in whole.tolist()]

    def named(self, slots: Iterable[int]) -> list[str]:
        return list(map(self.ids.__getitem__, slots))

    def _grow(self, rows: int) -> None:
        old, self.places = self.places, np.zeros((rows, len(self._numbers), 4), np.int64)
        self.places[: old.shape[0], : old.shape[1]] = old
