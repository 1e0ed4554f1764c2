"""`register`: how a call's rows are shared out, and how the results come together again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import numpy as np
from torch import Tensor

from tailrace._checks import one_of
from tailrace.balance import plan
from tailrace.balance.siblings import PROMPT, Siblings, group_labels, numbered
from tailrace.batch import Batch, Ragged, columns
from tailrace.batch.columns import counted_columns
from tailrace.batch.ids import Ids
from tailrace.batch.indices import Ints
from tailrace.errors import InputError
from tailrace.store import BatchMeta
from tailrace.workers.conversion import Arguments, Function, through_store
from tailrace.workers.rows import Rows, aligned, in_order

_ROWS = (Batch, BatchMeta)
SPLITTING = ("even", "balanced")
DISPATCH_ATTRIBUTE = "_tailrace_dispatch"


@dataclass(frozen=True)
class Shard:
    """Which of the caller's rows a worker was given."""

    rows: Ints
    ids: Ids


class Dispatch:
    """The options of `register` that say who gets which rows."""

    def __init__(
        self, mode: str, by: str | Iterable[str] | None, modes: Sequence[str], together: str | None = None
    ) -> None:
        self.mode = one_of("dispatch", mode, modes)
        if by is not None and mode != "balanced":
            raise InputError(f"by={by!r} needs dispatch='balanced', not {mode!r}")
        if together is not None and (mode != "balanced" or not isinstance(together, str)):
            raise InputError(f"together={together!r} must be a column's name, and needs dispatch='balanced'")
        self.together, self.by = together, counted_columns("tokens" if by is None else by)

    def split(self, arguments: Arguments, count: int) -> list[tuple[Shard, Arguments]]:
        """Every Batch and BatchMeta is split alike. Other arguments go to each shard."""
        found: list[Rows] = arguments.find(_ROWS)
        if not found:
            raise InputError(f"dispatch={self.mode!r} needs a Batch or a BatchMeta among the arguments")
        ids = found[0].ids
        arguments = arguments.map(_ROWS, lambda rows: in_order(rows, ids, "every argument that is split"))
        even = self.mode == "even"
        indices = np.array_split(np.arange(len(ids)), count) if even else self._balance(arguments, count)
        return [
            (Shard(own, ids.take(own)), arguments.map(_ROWS, methodcaller("take", own))) for own in indices
        ]

    def _balance(self, arguments: Arguments, count: int) -> list[Ints]:
        found: list[Rows] = arguments.find(_ROWS)
        lengths = np.sum([_lengths(found, name) for name in self.by], axis=0)
        if self.together is None:
            return [steps[0] for steps in plan(lengths, ranks=count).indices]
        rows = next((rows for rows in found if self.together in rows), found[0])
        if isinstance(rows, BatchMeta) and self.together in rows:
            rows = rows.store.get(rows, columns=[self.together])  # a label for each row, and no tokens
        groups = numbered(group_labels(self.together, rows))
        prompts = _lengths(found, PROMPT) if PROMPT in self.by else np.zeros_like(groups)
        return [steps[0] for steps in Siblings.by_length(groups, prompts).plan(lengths, ranks=count).indices]


def register(
    function: Function | None = None,
    /,
    *,
    dispatch: str = "all",
    by: str | Iterable[str] | None = None,
    together: str | None = None,
    columns: str | Iterable[str] | None = None,
    store: bool = True,
) -> Function:
    """Make a method, sync or async, callable on a `WorkerGroup`, which has an example.

    Args:
        dispatch: "all" calls every rank, and "first" only rank 0. "even" splits the rows by their number,
            and "balanced" by their tokens.
        by: The ragged columns whose tokens are balanced: "tokens" unless given.
        together: A column. Rows with the same value in it go to one shard, and a prompt that they share counts once.
        columns, store: As for `through_store`.
    """
    how = Dispatch(dispatch, by, ("all", "first", *SPLITTING), together)
    convert = through_store(columns=columns, store=store)

    def decorate(function: Function) -> Function:
        method: Function = convert(function)
        setattr(method, DISPATCH_ATTRIBUTE, how)
        return method

    return decorate if function is None else decorate(function)


def joined(shards: Sequence[Shard], results: Sequence[object]) -> object:
    """Results that have rows, as one in the caller's order. Any others as a list, one for each shard."""
    numbers = [number for number, shard in enumerate(shards) if len(shard.rows)] or [0]
    if not any(_has_rows(results[number]) for number in numbers):
        return list(results)
    if len(kinds := {type(results[number]).__name__ for number in numbers}) > 1:
        raise InputError(f"the shards must return one type, not {' and '.join(sorted(kinds))}")
    parts = []
    for number in numbers:
        try:
            parts.append(_part(results[number], shards[number]))
        except InputError as error:
            raise InputError(f"shard {number}: {error}") from None
    order = np.argsort(np.concatenate([shards[number].rows for number in numbers]))
    if isinstance(parts[0], Rows):
        return type(parts[0]).concat(parts).take(order)
    column = columns.take(columns.concat(parts), order)
    return list(column) if isinstance(column, list) else column  # a batch's own lists are read-only


def _has_rows(result: object) -> bool:
    is_array = isinstance(result, Tensor | np.ndarray) and result.ndim > 0
    return is_array or isinstance(result, Rows | Ragged | list)


def _part(result: Any, shard: Shard) -> Any:
    """A result that has rows, in its shard's order."""
    if isinstance(result, Batch):
        return aligned(result, shard.ids)
    if isinstance(result, BatchMeta):
        return in_order(result, shard.ids, "the result")
    if len(result) != len(shard.rows):
        raise InputError(
            f"a {type(result).__name__} of {len(result)} was returned for {len(shard.rows)} rows; "
            "return what is not for each row in a dict"
        )
    return columns.as_column("the result", result)


def _lengths(found: list[Rows], name: str) -> Ints:
    if (rows := next((rows for rows in found if name in rows), None)) is None:
        raise InputError(f"there is no column {name!r} to balance by; set by= to one of {found[0].columns}")
    if isinstance(rows, BatchMeta):
        return rows.lengths(name)
    if not isinstance(column := rows[name], Ragged):
        raise InputError(f"by={name!r} must name a Ragged column, not a {type(column).__name__}")
    return column.lengths
