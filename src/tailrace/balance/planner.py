"""`plan`: its arguments, checked and turned into integers."""

import math
import numbers
import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tailrace._checks import function, whole_number
from tailrace.balance.packing import ascending, totals
from tailrace.balance.result import Ints, Plan
from tailrace.balance.search import solve
from tailrace.balance.steps import Problem
from tailrace.errors import InputError

Cost = Callable[[Ints], ArrayLike]

# Sums of lengths and of costs stay below this, far from overflowing int64.
_TOTAL_BITS = 50


def plan(
    lengths: ArrayLike,
    *,
    ranks: int = 1,
    max_tokens: int | None = None,
    min_steps: int = 1,
    step_multiple: int = 1,
    equal_rows: bool = False,
    groups: ArrayLike | None = None,
    cost: Cost | None = None,
) -> Plan:
    """Assign rows to ranks and micro-batches, in few steps and with even loads in each.

    Every row is used once and every rank takes the same number of steps. The same arguments give the same
    plan on every rank.

    Args:
        lengths: Each row's tokens: a list, an array or a tensor of integers.
        ranks: How many ranks share the rows.
        max_tokens: The most tokens in one micro-batch. Without it, rows are only partitioned.
        min_steps: The fewest micro-batches for each rank.
        step_multiple: The number of steps is a multiple of this, as pipeline stages need.
        equal_rows: The ranks' row counts differ by one at most, or as little as `groups` allow.
        groups: An integer or a string for each row. Rows with the same one go to the same rank.
        cost: Maps the array of lengths to what is balanced in their place. See `attention_cost`.

    >>> plan([8, 7, 6, 5, 4], ranks=2, max_tokens=16).indices  # [rank][step]
    ((array([2, 3, 4]),), (array([0, 1]),))
    """
    ranks = whole_number("ranks", ranks, 1)
    min_steps = whole_number("min_steps", min_steps, 1)
    step_multiple = whole_number("step_multiple", step_multiple, 1)
    tokens = _lengths(lengths)
    cap = _cap(tokens, max_tokens)
    costs = tokens if cost is None else _as_integers(costs_of(cost, tokens))
    labels = None
    if groups is not None:
        given = _flat_array("groups", groups, "iuUSO", "integers or strings", len(tokens))
        labels = np.unique(given, return_inverse=True)[1]
    problem = Problem(tokens, costs, labels, ranks, cap, min_steps, step_multiple, bool(equal_rows))
    batches, steps = solve(problem)
    sizes = np.bincount(batches, minlength=ranks * steps).reshape(ranks, steps)
    return Plan(ascending(batches), sizes, totals(tokens, batches, sizes.size).reshape(sizes.shape))


def attention_cost(hidden_size: int) -> Cost:
    """A `cost` for a transformer of this width: a row's tokens, plus attention's square.

    A layer's weights take about 24 h² operations a token, and its attention 4 h for each pair of tokens.
    """
    return partial(_with_attention, whole_number("hidden_size", hidden_size, 1))


def _with_attention(hidden_size: int, lengths: Ints) -> ArrayLike:
    return lengths * (1 + lengths / (6 * hidden_size))


def _flat_array(name: str, values: Any, kinds: str, what: str, rows: int | None = None) -> np.ndarray:
    """`values` as a flat array of one of numpy's `kinds`, where O stands for integers of any size."""
    usable = isinstance(values, np.ndarray) and values.dtype.kind in kinds and values.dtype.kind != "O"
    if hasattr(values, "tolist") and not usable:
        values = values.tolist()  # reads a tensor on any device, and an array of objects
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.asarray(None)
    if array.ndim == 1 and array.dtype.kind in "fO" and "O" in kinds:
        # numpy has no integer type for both 7 and 2**63, and as floats close hashes would become one.
        whole = all(isinstance(value, numbers.Integral) for value in values)
        array = np.array([int(value) for value in values], object) if whole else np.asarray(None)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in kinds):
        raise InputError(f"{name} must be a flat sequence of {what}, not {reprlib.repr(values)}")
    if rows is not None and len(array) != rows:
        raise InputError(f"{name} must have one value for each of the {rows} rows, not {len(array)}")
    return array


def _lengths(lengths: ArrayLike) -> Ints:
    array = _flat_array("lengths", lengths, "iu", "integers")
    if array.min(initial=0) < 0:
        raise InputError(f"row {array.argmin()} has a negative length, {array.min()}")
    if (total := array.sum(dtype=np.float64)) >= 2**_TOTAL_BITS:
        raise InputError(f"lengths must add up to less than 2**{_TOTAL_BITS}, not {total:.3g}")
    return array.astype(np.int64)


def _cap(tokens: Ints, max_tokens: int | None) -> int:
    everything = max(int(tokens.sum()), 1)
    if max_tokens is None:
        return everything
    cap = min(whole_number("max_tokens", max_tokens, 1), everything)
    if len(long := np.flatnonzero(tokens > cap)):
        others = f"; {len(long)} rows are too long, the longest {tokens.max()}" if len(long) > 1 else ""
        raise InputError(f"row {long[0]} has {tokens[long[0]]} tokens, more than max_tokens={cap}{others}")
    return cap


def costs_of(cost: Cost | None, lengths: Ints) -> NDArray[np.float64]:
    """What the argument `cost` makes of these lengths, checked. Without it, a row costs its length."""
    function("cost", cost, "a function of the array of lengths", optional=True)
    given = lengths if cost is None else cost(lengths.copy())
    costs = _flat_array("cost(lengths)", given, "biuf", "numbers", len(lengths)).astype(np.float64)
    if len(bad := np.flatnonzero(~np.isfinite(costs) | (costs < 0))):
        raise InputError(f"cost must give finite numbers from 0 up, but row {bad[0]} costs {costs[bad[0]]}")
    return costs


def _as_integers(costs: NDArray[np.float64]) -> Ints:
    """Costs in the same proportions whose sums are exact: [0.5, 1.5] gives [1, 3]."""
    bits = _TOTAL_BITS - len(costs).bit_length() - math.frexp(costs.max(initial=0))[1]
    scaled: Ints = np.rint(np.ldexp(costs, bits)).astype(np.int64)
    return scaled // max(int(np.gcd.reduce(scaled)), 1)
