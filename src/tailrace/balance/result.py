"""The `Plan` that `plan` returns."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Which rows each rank takes at each step. Made by `plan`.

    `order` lists every row once, rank by rank and step by step. `sizes` and `tokens` are ranks x steps
    arrays of each micro-batch's rows and tokens. Do not write to them: they are not locked only because torch
    warns whenever a locked array indexes a tensor.
    """

    order: Ints
    sizes: Ints
    tokens: Ints

    @property
    def ranks(self) -> int:
        return int(self.sizes.shape[0])

    @property
    def steps(self) -> int:
        return int(self.sizes.shape[1])

    @cached_property
    def indices(self) -> tuple[tuple[Ints, ...], ...]:
        """`indices[rank][step]` holds row numbers, ascending. It is empty where the rank has run out of rows."""
        bounds = [0, *np.cumsum(self.sizes).tolist()]
        parts = [self.order[start:stop] for start, stop in pairwise(bounds)]
        return tuple(tuple(parts[start : start + self.steps]) for start in range(0, len(parts), self.steps))

    @cached_property
    def inverse(self) -> Ints:
        """The permutation that undoes `order`: `rows[plan.order][plan.inverse]` is `rows`."""
        inverse = np.empty_like(self.order)
        inverse[self.order] = np.arange(len(self.order))
        return inverse

    def __eq__(self, other: object) -> bool:
        return self._value() == other._value() if isinstance(other, Plan) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._value())

    def __reduce__(self) -> tuple[object, ...]:
        return Plan, (self.order, self.sizes, self.tokens)  # without the cached properties

    def __repr__(self) -> str:
        tokens = f"tokens per rank {_span(self.tokens.sum(axis=1))}, per micro-batch {_span(self.tokens)}"
        return f"Plan(rows={len(self.order)}, ranks={self.ranks}, steps={self.steps}, {tokens})"

    def _value(self) -> tuple[int, bytes, bytes, bytes]:
        return self.ranks, self.order.tobytes(), self.sizes.tobytes(), self.tokens.tobytes()


def _span(values: Ints) -> str:
    low, high = int(values.min()), int(values.max())
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"
