"""Groups of rows as the units of a plan, where rows that have the same prompt pay for it once."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailrace._checks import whole_number
from tailrace.balance.planner import Cost, costs_of, plan
from tailrace.balance.result import Ints, Plan
from tailrace.errors import InputError

PROMPT = "prompt_ids"  # the column that siblings share


@dataclass(frozen=True)
class Siblings:
    """For each row: its group, a number that rows with the same prompt have in common, and that prompt's tokens."""

    groups: Ints
    prompts: Ints
    prompt_lengths: Ints

    @staticmethod
    def by_length(groups: Ints, prompt_lengths: Ints) -> "Siblings":
        """For balancing, without the tokens: within a group, prompts of one length are taken to be the same."""
        return Siblings(groups, numbered(prompt_lengths.tolist()), prompt_lengths)

    def units(self, lengths: Ints, max_tokens: int | None = None) -> Ints:
        """Each row's unit: its group, or a part of the group where that is too big for `max_tokens`."""
        if max_tokens is None:
            return self.groups
        units = np.zeros(len(lengths), np.int64)
        unit, room, group, prompt = -1, 0, -1, -1
        for row in np.lexsort((-lengths, self.prompts, self.groups)).tolist():
            need = lengths[row] - self.prompt_lengths[row] * (self.prompts[row] == prompt)
            if self.groups[row] != group or need > room:
                unit, room, need = unit + 1, max_tokens, lengths[row]
            units[row], room, group, prompt = unit, room - need, self.groups[row], self.prompts[row]
        return units

    def totals(self, units: Ints, rows: np.ndarray, prompts: np.ndarray) -> NDArray[np.float64]:
        """Each unit's cost, from those of `rows` and `prompts`: rows of 10 and 12 that share a prompt of 4 cost 18."""
        repeats = np.ones(len(units), bool)
        repeats[np.unique(units * len(units) + self.prompts, return_index=True)[1]] = False
        return np.bincount(units, np.maximum(rows - prompts * repeats, 0)).astype(np.float64)

    def plan(
        self, lengths: Ints, *, max_tokens: int | None = None, cost: Cost | None = None, **options: Any
    ) -> Plan:
        """As `plan`, but each unit stays in one micro-batch."""
        if max_tokens is not None and lengths.max(initial=0) > whole_number("max_tokens", max_tokens, 1):
            plan(lengths, max_tokens=max_tokens)  # raises, and names the row
        units = self.units(lengths, max_tokens)
        tokens = self.totals(units, lengths, self.prompt_lengths).astype(np.int64)
        costs = self.totals(units, costs_of(cost, lengths), costs_of(cost, self.prompt_lengths))
        whole = plan(tokens, max_tokens=max_tokens, cost=None if cost is None else lambda _: costs, **options)
        places = np.repeat(np.arange(whole.sizes.size), whole.sizes.ravel())[whole.inverse][units]
        sizes = np.bincount(places, minlength=whole.sizes.size).reshape(whole.sizes.shape)
        return Plan(np.argsort(places, kind="stable"), sizes, whole.tokens)


def numbered(labels: Iterable[Hashable]) -> Ints:
    """A number for each label, from 0 in the order of first appearance: b, a, b gives 0, 1, 0."""
    known: dict[Hashable, int] = {}
    return np.array([known.setdefault(label, len(known)) for label in labels], np.int64)


def group_labels(together: object, batch: Any) -> Sequence[int | str]:
    """The values of the column that the argument `together` names, in a Batch, which this layer cannot import."""
    if not isinstance(together, str) or (len(batch) and together not in batch):
        raise InputError(f"together must name one of the columns {batch.columns}, not {together!r}")
    column = batch[together] if len(batch) else []
    cells = column if isinstance(column, list) else column.tolist()
    labels = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells]
    if odd := [f"{label!r:.50}" for label in labels if not isinstance(label, int | str)]:
        raise InputError(f"together={together!r} must name a column of integers or strings, not of {odd[0]}")
    return labels
